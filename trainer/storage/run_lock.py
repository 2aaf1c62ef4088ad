"""Keeps a second job out of a run folder.

The system's lock answers at once, but on a cluster it may be local to each node, or absent. So the job also holds a
lease: a file that it touches every few seconds.
"""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from trainer.errors import InputError, TrainingError
from trainer.plumbing.files import explaining_failure

LOCK, LEASE = ".lock", ".lease"
SILENT_SECONDS = 30.0
"""A holder that has not touched the lease for this long is taken to be dead."""
_SECONDS_TO_LET_GO = 3  # a job that was just killed may take a moment
_log = logging.getLogger(__name__)


class RunLock:
    def __init__(self, folder: Path) -> None:
        self.folder, self._beat = folder, SILENT_SECONDS / 10
        self._lease = SoftFileLease(
            folder / LEASE, lease_duration=SILENT_SECONDS, heartbeat_interval=self._beat, thread_local=False
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            with explaining_failure(self.folder / LOCK):
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    lock = FileLock(self.folder / LOCK, timeout=_SECONDS_TO_LET_GO, fallback_to_soft=False)
                    locks.enter_context(lock)
                except Timeout:
                    raise self._busy() from None
                except OSError:  # the file system has no locks; any other cause stops the lease too
                    pass
                self._take_lease()
                locks.callback(self._lease.release)
            yield

    def check_still_held(self) -> None:
        """Call before writing: a job that was suspended may have been taken for dead."""
        if not (owner := self._lease.owner) or owner.token != self._lease.token:
            raise TrainingError(
                f"{self.folder / LEASE} no longer names this job: the folder was moved, or another job has taken it "
                "over. This one stops and writes nothing more. Run it again when the folder is free."
            )

    def _take_lease(self) -> None:
        """The library would wait for a living holder to finish, and this refuses at its first sign of life."""
        if self._acquired(self._beat / 10):
            return
        _log.info("%s names another job. Waiting up to %g s to see whether it lives.", self.folder, SILENT_SECONDS)
        first, deadline = self._last_touch(), time.monotonic() + 2 * SILENT_SECONDS
        while not self._acquired(self._beat):
            if self._last_touch() not in (first, None) or time.monotonic() > deadline:
                raise self._busy()

    def _acquired(self, seconds: float) -> bool:
        with contextlib.suppress(Timeout):
            self._lease.acquire(seconds)
        return self._lease.is_locked

    def _last_touch(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / LEASE).stat().st_mtime_ns
        return None

    def _busy(self) -> InputError:
        who = f" (process {owner.pid} on {owner.hostname})" if (owner := self._lease.owner) else ""
        return InputError(f"Another job is running in {self.folder}{who}. Stop it, or choose another run_dir.")
