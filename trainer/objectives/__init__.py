"""Losses that methods share. Each is written so that its mean over the ranks is the global-batch loss."""
