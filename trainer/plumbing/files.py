"""Writes that are whole or absent, whenever the process dies, and that fail with a message."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from data_shards.storage import written_atomically
from trainer.errors import InputError, TrainingError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into a message."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        failure = f"{path} could not be written ({error.strerror or error})."
        if error.errno in NO_ROOM:
            mend = "Earlier files are unharmed: free some disk space and run the same command again."
            raise TrainingError(f"{failure} {mend}") from error
        raise InputError(f"{failure} Choose another place, or allow writing there.") from error


@contextlib.contextmanager
def written(path: Path, called: Path | None = None) -> Iterator[BinaryIO]:
    """A file that reaches `path` whole or not at all, also beside another writer or through a link or a pipe.

    `called` is its name in messages, if that is not `path`.
    """
    with explaining_failure(called or path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(path) as stream:
            yield stream


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or a new folder under; it becomes `path` once it is on the disk.

    For a path that has one writer, such as a checkpoint's folder. Files go through `written`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    remove(partial)
    try:
        yield partial
        for part in [*partial.rglob("*"), partial]:
            _flush(part)
        partial.replace(path)
        _flush(path.parent)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with written(path) as stream:
        stream.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def as_text(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula. A number, such as -1, is none."""
    if re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
