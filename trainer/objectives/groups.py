"""Moved to trainer.adaptation.groups."""

from trainer.adaptation.groups import find_groups

__all__ = ["find_groups"]
