"""Tells a file that a command wrote, and nobody has changed since, from one that holds somebody's work.

Each output's checksum is noted in the cache, under its path.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from data_shards.storage import cache_folder, checksum, written_atomically


def remember(path: Path) -> None:
    """Call once `path` is written. Without a note, the next command is only more careful."""
    with suppress(OSError):
        if _is_stored(path):
            _note(path).parent.mkdir(parents=True, exist_ok=True)
            with written_atomically(_note(path)) as note:
                note.write(checksum(path).encode())


def is_replaceable(path: Path) -> bool:
    """Whether nothing would be lost: it is absent, empty, a pipe or a device, or as a command left it."""
    if not _is_stored(path) or not path.stat().st_size:
        return True
    return _note(path).is_file() and not is_edited(path)


def is_edited(path: Path) -> bool:
    """Whether a command wrote a file there, and it now holds something else."""
    with suppress(OSError):
        return _is_stored(path) and _note(path).read_bytes() != checksum(path).encode()
    return False


def _is_stored(path: Path) -> bool:
    """What the shell has tied /dev/stdout to is its own affair."""
    return path.is_file() and not (path.is_symlink() and path.absolute().parts[1] in ("dev", "proc"))


def _note(path: Path) -> Path:
    return cache_folder() / "outputs" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
