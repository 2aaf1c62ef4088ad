"""Comparison methods."""
