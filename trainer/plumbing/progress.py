"""Says that long work goes on: `progress` where it can be counted, and `waiting` where it cannot."""

from data_shards.progress import progress, waiting

__all__ = ["progress", "waiting"]
