"""Turns image sets into batches of views on a device."""
