"""Says that long work goes on: `progress` where it can be counted, and `waiting` where it cannot."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from data_shards.progress import SECONDS_BEFORE_A_LINE, SECONDS_BETWEEN_LINES, progress

__all__ = ["progress", "waiting"]


@contextlib.contextmanager
def waiting(title: str, shown: bool = True) -> Iterator[None]:
    """Says what the work is if it takes long, and for how long it has gone on."""
    done, began = threading.Event(), time.monotonic()

    def speak() -> None:
        pause = SECONDS_BEFORE_A_LINE
        while not done.wait(pause):
            print(f"{title}... {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
            pause = SECONDS_BETWEEN_LINES

    if shown:
        threading.Thread(target=speak, daemon=True).start()
    try:
        yield
    finally:
        done.set()
