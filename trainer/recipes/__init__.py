"""From recipes, tasks and flags to a checked `Config`."""
