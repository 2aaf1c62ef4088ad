"""Phrases as teachers: a vision-language model labels concepts, reads class names and offers names."""
