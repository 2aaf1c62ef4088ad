"""The cache folder, locks and atomic writes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from data_shards.errors import DataError, log

PARTIAL_SUFFIX = ".partial"
RECEIPTS_FOLDER = ".receipts"
"""Marks a folder that `pack` has begun and not finished."""


def cache_folder() -> Path:
    """Where sources are packed and remote shards are kept."""
    if chosen := os.environ.get("CONCEPTSHIFT_DATA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "conceptshift" / "data"


@contextmanager
def locked(lock_file: Path) -> Iterator[None]:
    """Lets one process in at a time. The system frees the lock when its holder dies."""
    lock = FileLock(lock_file)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            log.info("Waiting for another process that is writing in %s", lock_file.parent)
            lock.acquire()
    except OSError as error:
        raise unwritable(lock_file.parent, error) from None
    try:
        yield
    finally:
        lock.release()


def unwritable(path: Path, error: OSError) -> DataError:
    """The error for a place that cannot be written."""
    mend = "set CONCEPTSHIFT_DATA_CACHE to" if path.is_relative_to(cache_folder()) else "choose"
    return DataError(f"Cannot write {path}: {error.strerror}. Make room or allow writing, or {mend} another place.")


@contextmanager
def written_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that gets its name only when it is whole and on disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checksum(path: Path, algorithm: str = "sha256") -> str:
    """A file's digest, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
