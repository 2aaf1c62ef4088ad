"""Files that are whole or absent: after a kill, on a full disk, and beside another writer."""

import errno
import os
import re
import secrets
import shutil
import socket
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import psutil

PARTIAL_NAME = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)
_ABANDONED_SECONDS = 24 * 3600


def written_atomically(path: Path) -> AbstractContextManager[BinaryIO]:
    """A file whose content reaches `path` only when it is whole. Failures are raised as OSError.

    A link is followed, and a pipe or device is written to, not replaced. The umask decides the permissions.
    The file can always seek, and until the block ends it can be read under its `name`.
    """
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        mode = stat.S_IFREG
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if (descriptor := _descriptor_behind(path)) is not None:
        return _sent_when_whole(descriptor)
    return _renamed_when_whole(path.resolve()) if stat.S_ISREG(mode) else _sent_when_whole(path)


@contextmanager
def _renamed_when_whole(path: Path) -> Iterator[BinaryIO]:
    _remove_abandoned(path.parent)
    # Only the start of the name, which may be as long as a name can be.
    partial = path.with_name(f".{path.name[:40]}.{_host()}-{os.getpid()}-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # not every file system can flush a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _sent_when_whole(target: Path | int) -> Iterator[BinaryIO]:
    """What went into a pipe cannot be taken back, so the content is gathered first."""
    # Opened first, so that a reader at the other end is released even if nothing comes.
    with open(target, "wb", closefd=isinstance(target, Path)) as stream, tempfile.TemporaryDirectory() as folder:
        gathered = Path(folder, "content")
        with gathered.open("wb") as file:
            yield file
        with gathered.open("rb") as whole:
            shutil.copyfileobj(whole, stream)


def _descriptor_behind(path: Path) -> int | None:
    """The open descriptor that a name such as /dev/stdout stands for. The shell may have tied it to a plain file."""
    descriptors = Path("/dev/fd").resolve()
    while not (path.name.isdecimal() and path.parent.resolve() == descriptors):
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


def _remove_abandoned(folder: Path) -> None:
    """Removes what killed writers left. Whether another machine's writer lives, only the file's age can tell."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if writer := PARTIAL_NAME.fullmatch(entry.name):
                is_dead = writer["host"] == _host() and not psutil.pid_exists(int(writer["pid"]))
                with suppress(OSError):
                    if is_dead or time.time() - entry.stat().st_mtime > _ABANDONED_SECONDS:
                        Path(entry).unlink()


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
