"""Keeps a second job out of a run folder, also where file locks are local to each node or absent.

The lock file is locked if the system can. Its holder also writes its name into it and touches it every few seconds.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainer.errors import InputError, TrainingError
from trainer.files import explaining_failure

LOCK = ".lock"
SILENT_SECONDS = 30.0
"""A holder that has not touched the file for this long is taken to be dead."""
_TOUCHES_IN_THAT_TIME = 10
_SECONDS_TO_LET_GO = 3  # a job that was just killed may take a moment
_log = logging.getLogger(__name__)


class RunLock:
    def __init__(self, folder: Path) -> None:
        self.file = folder / LOCK
        self._name = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(4)}"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with explaining_failure(self.file):
                self.file.parent.mkdir(parents=True, exist_ok=True)
                stream = stack.enter_context(self.file.open("ab", buffering=0))
                if locked := self._lock(stream.fileno()):
                    stack.callback(fcntl.flock, stream, fcntl.LOCK_UN)  # closing would leave it to forked workers
                self._outwait_holder(locked)
                stream.truncate(0)
                stream.write(self._name.encode())
            done = threading.Event()
            toucher = threading.Thread(target=self._touch_until, args=(done,), daemon=True)
            toucher.start()
            try:
                yield
            finally:
                done.set()
                toucher.join()
                with contextlib.suppress(OSError):
                    if self._holder() == self._name:
                        stream.truncate(0)

    def check_still_held(self) -> None:
        """Call before writing: a job that was suspended may have been taken for dead."""
        if self._holder() != self._name:
            raise TrainingError(
                f"{self.file} no longer names this job: the folder was moved, or another job has taken it over. "
                "This one stops and writes nothing more. Run it again when the folder is free."
            )

    def _lock(self, descriptor: int) -> bool:
        """False where the file system has no locks."""
        deadline = time.monotonic() + _SECONDS_TO_LET_GO
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                if time.monotonic() > deadline:
                    raise self._busy() from None
                time.sleep(0.05)
            except OSError:
                return False
            else:
                return True

    def _outwait_holder(self, locked: bool) -> None:
        if not (holder := self._holder()):
            return
        host, pid = [*holder.split(), ""][:2]
        if host == socket.gethostname() and pid.isdecimal() and (locked or not psutil.pid_exists(int(pid))):
            return
        _log.info("%s names another job. Waiting up to %g s to see whether it lives.", self.file, SILENT_SECONDS)
        # The time is compared only with its own earlier value, as the nodes' clocks may differ.
        touched, deadline = self._last_touch(), time.monotonic() + SILENT_SECONDS
        while time.monotonic() < deadline:
            time.sleep(SILENT_SECONDS / _TOUCHES_IN_THAT_TIME)
            if not self._holder():
                return
            if self._last_touch() != touched:
                raise self._busy()
        _log.warning("The job that %s names gives no sign of life, so this one takes over.", self.file)

    def _touch_until(self, done: threading.Event) -> None:
        while not done.wait(SILENT_SECONDS / _TOUCHES_IN_THAT_TIME):
            with contextlib.suppress(OSError):
                os.utime(self.file)

    def _last_touch(self) -> int:
        with self.file.open("rb") as stream:  # opening makes NFS ask the server
            return os.fstat(stream.fileno()).st_mtime_ns

    def _holder(self) -> str:
        try:
            return self.file.read_text(errors="replace").strip()
        except FileNotFoundError:
            return ""

    def _busy(self) -> InputError:
        words = self._holder().split()
        who = f" (process {words[1]} on {words[0]})" if len(words) == 3 else ""
        return InputError(
            f"Another job is running in {self.file.parent}{who} and holds {self.file}. "
            "Stop it, or choose another run_dir."
        )
