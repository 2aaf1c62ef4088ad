"""Safe writes, progress and the size of memory, for every other package."""
