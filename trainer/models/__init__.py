"""Backbones, concept heads, decoders and discriminators."""
