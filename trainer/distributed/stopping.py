"""Lets every rank stop at the same step when any of them is asked to."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from trainer.collectives import rank, world_size
from trainer.errors import TrainingError

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_BY_FILE = 255
_LOOK_SECONDS = 1.0
_stepping = threading.Event()


class Stopped(Exception):
    """Training was asked to stop, and has a checkpoint."""

    def __init__(self, exit_status: int, place: str) -> None:
        self.exit_status, self.place = exit_status, place


def _stop_file() -> Path | None:
    """No launcher has to pass on a request that is made by writing this file."""
    return Path(file) if (file := os.environ.get("CONCEPTSHIFT_STOP_FILE")) else None


@contextlib.contextmanager
def stopping_at_once(own_rank: int) -> Iterator[None]:
    """Outside the steps, the stop file ends the process where it stands, even inside a collective.

    That loses nothing: packed shards, features and results are all written atomically, piece by piece.
    """
    if (file := _stop_file()) is None:
        yield
        return
    done = threading.Event()
    _stepping.clear()

    def stop_if_asked() -> None:
        if file.exists():
            time.sleep(3 * _LOOK_SECONDS)  # until every rank has seen it
            if own_rank == 0:
                print("Stopped as asked. Run the same command again to go on.", flush=True)
                file.unlink(missing_ok=True)
            else:
                time.sleep(_LOOK_SECONDS)  # the first rank's answer comes before any rank's end
            os._exit(0)

    def watch() -> None:
        while not done.wait(_LOOK_SECONDS):
            if not _stepping.is_set():
                stop_if_asked()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except TrainingError:
        stop_if_asked()  # a rank that has stopped looks dead to the others
        raise
    finally:
        done.set()
        watcher.join()


class StopRequests:
    """During the steps: watches the signals and the stop file, so that a checkpoint is written first."""

    def __init__(self, timeout: int) -> None:
        self._asked = self._agreed = 0
        self._acknowledged = False
        self._file = _stop_file() if rank() == 0 else None
        self._next_look = 0.0
        # torchrun's workers outlive a launcher that is killed outright, and would keep the run folder locked.
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        # The vote runs between hosts and is read one step later, so it never waits for the device.
        self._group: Any = (
            dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout)) if world_size() > 1 else None
        )
        self._ballot = torch.zeros(1, dtype=torch.int32)
        self._vote: Any = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        _stepping.set()
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not self._acknowledged:  # or the other ranks could see the file before the first has removed it
            _stepping.clear()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if error_type is None and self._vote is not None:
            self._vote.wait()

    def _on_signal(self, number: int, _: object) -> None:
        self._asked = number

    def agreed(self) -> bool:
        """Every rank calls this once a step and gets the same answer."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            if self._file is not None and self._file.exists():
                self._asked = _BY_FILE
            elif self._launcher not in (None, os.getppid()):
                self._asked = signal.SIGTERM
        if self._group is None:
            self._agreed = self._asked
            return bool(self._agreed)
        if self._vote is not None:
            self._vote.wait()
            self._agreed = int(self._ballot)
        self._ballot.fill_(self._asked)
        self._vote = dist.all_reduce(self._ballot, dist.ReduceOp.MAX, self._group, async_op=True)
        return bool(self._agreed)

    def acknowledge(self) -> int:
        """Call once the checkpoint is safe; returns the exit status. Removing the file tells its maker so."""
        self._acknowledged = True
        if self._agreed != _BY_FILE:
            return 128 + self._agreed
        if self._file is not None:
            self._file.unlink(missing_ok=True)
        return 0
