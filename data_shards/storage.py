"""The cache folder, locks and checksums."""

import errno
import fcntl
import hashlib
import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from data_shards.atomic_files import written_atomically as written_atomically
from data_shards.errors import DataError, log

RECEIPTS_FOLDER = ".receipts"
"""Marks a folder that `pack` has begun and not finished."""
LOCK_TIMEOUT_SECONDS = 30.0
"""How long a lock's holder may give no sign of life. One that lives may hold it for any time."""
_SIGNS_IN_A_TIMEOUT = 10
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def cache_folder() -> Path:
    """Where sources are packed and remote shards are kept."""
    if chosen := os.environ.get("CONCEPTSHIFT_DATA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "conceptshift" / "data"


def copy_of(kind: str, what: str, state: str, label: str = "") -> Path:
    """The cache's folder for a thing as it is now. The folders of its other states differ only after the last dash."""
    digests = [hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16] for text in (what, state)]
    return cache_folder() / kind / "-".join(filter(None, [label, *digests]))


def other_copies(folder: Path) -> list[Path]:
    """The folders of the same thing in its other states."""
    return [other for other in folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*") if other != folder]


def keep_while_alive(folder: Path, user: object) -> None:
    """Shields a folder from `remove_other_copies`, in every process, for as long as `user` exists."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_other_copies(folder: Path) -> None:
    """Those that are in use or being made stay until a later call."""
    for other in other_copies(folder):
        with suppress(OSError, NotImplementedError), FileLock(_lock_of(other), timeout=0):
            descriptor = os.open(other, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(other)
                _lock_of(other).unlink()
            finally:
                os.close(descriptor)


def _lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def make_once(path: Path, is_made: Callable[[Path], bool], make: Callable[[], object]) -> bool:
    """Makes `path` unless it is there, or another process makes it meanwhile. Returns whether this one did."""
    if is_made(path):
        return False
    with locked(_lock_of(path)):
        if is_made(path):
            return False
        make()
    return True


@contextmanager
def locked(lock_file: Path) -> Iterator[None]:
    """Spares processes doing the same work at once.

    The work must be right without it: a cluster's locks may be local to each node, or absent.
    """
    lock, done = FileLock(lock_file), threading.Event()
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        _acquire(lock, lock_file)
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise unwritable(lock_file, error) from None
        log.info("The file system cannot lock %s, so other processes may repeat this work", lock_file)

    def show_life() -> None:
        while not done.wait(LOCK_TIMEOUT_SECONDS / _SIGNS_IN_A_TIMEOUT):
            with suppress(OSError):
                os.utime(lock_file)

    pulse = threading.Thread(target=show_life, daemon=True)
    pulse.start()
    try:
        yield
    finally:
        done.set()
        pulse.join()
        lock.release()


def _acquire(lock: BaseFileLock, lock_file: Path) -> None:
    """Where the system has no locks the file itself is one, and it outlives a job that was killed."""
    if _try_for(0, lock):
        return
    log.info("Waiting for the process that holds %s", lock_file)
    last_sign, deadline = None, time.monotonic() + LOCK_TIMEOUT_SECONDS
    while not _try_for(LOCK_TIMEOUT_SECONDS / _SIGNS_IN_A_TIMEOUT, lock):
        with suppress(FileNotFoundError):
            # Compared with its own earlier value, as the nodes' clocks may differ.
            if (sign := lock_file.stat().st_mtime_ns) != last_sign:
                last_sign, deadline = sign, time.monotonic() + LOCK_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                log.warning("The holder of %s has been silent for %g s; taking over", lock_file, LOCK_TIMEOUT_SECONDS)
                lock_file.unlink()


def _try_for(seconds: float, lock: BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=seconds)
    except Timeout:
        return False
    return True


def unwritable(path: Path, error: OSError) -> DataError:
    """The error for a place that cannot be written."""
    mend = "set CONCEPTSHIFT_DATA_CACHE to" if path.is_relative_to(cache_folder()) else "choose"
    return DataError(f"Cannot write {path}: {error.strerror}. Make room or allow writing, or {mend} another place.")


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """A file's digest, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
