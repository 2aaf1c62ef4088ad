"""Moved to trainer.adaptation.class_names."""

from trainer.adaptation.class_names import are_words, read_class_names, spoken

__all__ = ["are_words", "read_class_names", "spoken"]
