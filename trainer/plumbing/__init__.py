"""Safe writes and the size of memory, for every other package."""
