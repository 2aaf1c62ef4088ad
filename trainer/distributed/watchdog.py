"""Ends a rank that would otherwise wait for hours for a dead one.

A collective's time-out does not cover long work between collectives, nor any collective inside a CUDA graph.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist

from trainer.collectives import rank, world_size

_log = logging.getLogger(__name__)
_GRACE_SECONDS = 10
"""An ordinary time-out goes first, since it ends the run in good order."""


class Watchdog:
    """A thread on each rank gives signs of life through the ranks' store, and listens for the next rank's."""

    def __init__(self, timeout: int) -> None:
        self._timeout = timeout
        self._done = threading.Event()
        self.stalled_seconds: Callable[[], float] = lambda: 0.0
        """How long the device has been at work that nothing else watches."""

    def __enter__(self) -> Self:
        if world_size() > 1:
            # A connection of its own, since one that waits for a key serves nobody else.
            store: Any = dist.group.WORLD.get_group_store().clone()  # type: ignore[union-attr]
            store.set_timeout(timedelta(seconds=self._timeout))
            threading.Thread(target=self._watch, args=(store, rank(), world_size()), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _watch(self, store: Any, own: int, ranks: int) -> None:
        neighbour, beats, heard, cause = (own + 1) % ranks, -1, time.monotonic(), ""
        while not cause and not self._done.wait(self._timeout / 30):
            try:
                store.add(f"conceptshift/beats/{own}", 1)
                if beats != (beats := store.add(f"conceptshift/beats/{neighbour}", 0)):
                    heard = time.monotonic()
                if time.monotonic() - heard > self._timeout:
                    store.set("conceptshift/lost", f"rank {neighbour} has died or been silent")
                elif self.stalled_seconds() > self._timeout:
                    store.set("conceptshift/lost", f"rank {own}'s captured step has waited for the others")
                cause = store.get("conceptshift/lost").decode() if store.check(["conceptshift/lost"]) else ""
            except dist.DistError:
                cause = "the first machine has died or been silent"
        if not self._done.wait(_GRACE_SECONDS):
            _log.error(
                "Rank %d lost contact: %s for %d s (distributed.timeout). Run again to resume.",
                *(own, cause, self._timeout),
            )
            os._exit(1)  # the main thread is inside a call that will not return
