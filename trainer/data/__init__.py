"""A run's images: which may train, which may select and which may only be scored."""
