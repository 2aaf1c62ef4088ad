"""Checks a set's shards when it is opened, in a time that does not grow with the set.

What this leaves unread, `PackedSet.read` checks image by image.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from data_shards.errors import DataError, log
from data_shards.manifest import DAMAGE_MARK, PackedSet, Shard
from data_shards.storage import cache_folder

CHECKED_AT_OPENING = 256 * 2**20


def open_checked(folder: Path) -> PackedSet:
    """Raises DataError if the set is incomplete, or if the shards that are read now are damaged."""
    pack = PackedSet(folder)
    shards = pack.manifest.shards
    if pack.has_image_checksums or sum(shard.bytes for shard in shards) <= CHECKED_AT_OPENING:
        pack.verify(_written_last(pack), indexes=False)
    elif unchecked := {shard: note for shard in shards if not (note := _note_of_check(pack, shard)).exists()}:
        log.info("%s has no checksum for each image, so it is read in full, once. Packing again adds them.", folder)
        pack.verify(list(unchecked), indexes=False)
        with suppress(OSError):  # then the next start reads it again
            for note in unchecked.values():
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
    return pack


def is_sound(folder: Path) -> bool:
    """Whether a folder of the cache can be used as it is."""
    try:
        open_checked(folder)
    except DataError:
        return False
    return not (folder / DAMAGE_MARK).exists()


def _written_last(pack: PackedSet) -> list[Shard]:
    """A shard that something has written to since it was packed is among these."""
    chosen, total = [], 0
    for shard in sorted(pack.manifest.shards, key=lambda shard: -pack.states[shard.file].st_ctime_ns):
        if total >= CHECKED_AT_OPENING:
            break
        chosen.append(shard)
        total += shard.bytes
    return chosen


def _note_of_check(pack: PackedSet, shard: Shard) -> Path:
    state = pack.states[shard.file]
    key = f"{pack.folder / shard.file} {shard.sha256} {state.st_ino} {state.st_mtime_ns} {state.st_ctime_ns}"
    return cache_folder() / "checked" / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
