"""The stored format: a folder of WebDataset tars, with a manifest and an index of every sample."""

import json
import os
import re
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from data_shards.conversion import Conversion, Levels, Trait
from data_shards.errors import DamagedSetError, DataError
from data_shards.grey_levels import Span
from data_shards.image_files import to_stored
from data_shards.storage import cache_folder, checksum, keep_while_alive, written_atomically

FORMAT = "conceptshift-shards"
VERSION = 3
"""Versions 1 and 2 record no conversion, and version 1 has no checksum for each image."""
MANIFEST_FILE = "manifest.json"
SAMPLES_FILE = "samples.safetensors"
REJECTED_FILE = "rejected.txt"
DAMAGE_MARK = ".damaged"
"""Left in a folder of the cache by a reader that met damage, so that the next start mends it."""
COLUMNS = ("label", "concepts", "content_id", "offset", "length", "size", "name_length")
_LATER_COLUMNS = ("crc32", "traits")
_OPEN_SHARDS = 128
_CHECKING_THREADS = 4


@dataclass(frozen=True)
class Shard:
    """One tar file. Its DALI index lies beside it, with the ending `.idx`."""

    file: str
    count: int
    bytes: int
    sha256: str
    index_sha256: str


@dataclass(frozen=True)
class Manifest:
    """What a packed set holds. It is written last, so a folder that has one is whole."""

    count: int
    class_names: list[str]
    concept_names: list[str]
    concept_groups: list[str]
    origin: str
    """The folder that the images' names are relative to; only its last two parts."""
    notes: list[str]
    skipped: int
    plan: str
    """A digest of the images, labels and options, by which `pack` knows that its work is done."""
    samples_sha256: str
    shards: list[Shard]
    version: int = VERSION
    bands: Sequence[int] | None = None
    levels: Sequence[float] | None = None
    """The values of deep images that became black and white."""
    span: Sequence[Any] | None = None
    """Their darkest and brightest values without outliers, and whether all are whole numbers."""

    @property
    def conversion(self) -> Conversion:
        return Conversion(
            tuple(self.bands) if self.bands else None, (self.levels[0], self.levels[1]) if self.levels else None
        )

    def write(self, folder: Path) -> None:
        with written_atomically(folder / MANIFEST_FILE) as file:
            file.write(json.dumps({"format": FORMAT, "version": self.version, **asdict(self)}, indent=1).encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        return Manifest.parse(folder / MANIFEST_FILE)

    @staticmethod
    def parse(path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            del fields["format"]
            if (version := fields["version"]) not in range(1, VERSION + 1):
                raise DataError(f"{path} has format version {version}; this release reads up to {VERSION}. Upgrade it.")
            manifest = Manifest(**{**fields, "shards": [Shard(**shard) for shard in fields["shards"]]})
            if outside := [shard.file for shard in manifest.shards if not re.fullmatch(r"shard-\d+\.tar", shard.file)]:
                raise _damage(path.parent, f"{path} names {outside[0]!r}, which is not a shard of its own folder")
        except DataError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damage(path.parent, f"{path} is not a readable manifest ({error})") from None
        return manifest


def is_packed(folder: Path) -> bool:
    """Whether a folder has a manifest of ours; other tools use that file name too."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(200) or (folder / SAMPLES_FILE).exists()


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None) -> None:
    """Saves named arrays as safetensors, atomically."""
    with written_atomically(path) as file:
        file.write(safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()}, metadata))


def marks(conversion: Conversion, traits: np.ndarray) -> np.ndarray:
    """What a conversion changes in the content ids of images with these traits."""
    return np.array([conversion.mark(kind) for kind in range(int(traits.max(initial=0)) + 1)], np.uint64)[traits]


def read_columns(folder: Path, manifest: Manifest) -> dict[str, np.ndarray]:
    """The index of every sample, if it matches its checksum and the manifest."""
    path = folder / SAMPLES_FILE
    if not _matches(path, manifest.samples_sha256):
        raise _damage(folder, f"{path} is missing or does not match its checksum")
    with suppress(safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError):
        columns = safetensors.numpy.load_file(path)
        counts = {len(columns[name]) for name in (*COLUMNS, *_LATER_COLUMNS[: manifest.version - 1])}
        counts |= {sum(shard.count for shard in manifest.shards), manifest.count}
        widths = {columns["concepts"].shape[1], len(manifest.concept_names), len(manifest.concept_groups)}
        if len(counts) == len(widths) == 1 and columns["label"].max() < len(manifest.class_names):
            return columns
    raise _damage(folder, f"{folder / MANIFEST_FILE} does not agree with {SAMPLES_FILE}")


def damaged_files(folder: Path, shards: Sequence[Shard], indexes: bool = True) -> list[str]:
    """The names of the tars, and of their indexes, that are missing or differ from what was packed."""
    expected = {folder / shard.file: shard.sha256 for shard in shards}
    if indexes:
        expected |= {(folder / shard.file).with_suffix(".idx"): shard.index_sha256 for shard in shards}
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        matches = pool.map(_matches, expected, expected.values())
        return sorted(path.name for path, is_sound in zip(expected, matches, strict=True) if not is_sound)


def _matches(path: Path, sha256: str) -> bool:
    try:
        return checksum(path) == sha256
    except PermissionError:
        raise DataError(f"Cannot read {path}: permission denied. Ask its owner to allow reading.") from None
    except OSError:
        return False


def _damage(folder: Path, problem: str) -> DamagedSetError:
    if _is_cached(folder):
        return DamagedSetError(f"{problem}. Run the command again, which mends the cache.")
    return DamagedSetError(f"{problem}. Copy the set again, or repeat its pack command, which mends it.")


def _is_cached(folder: Path) -> bool:
    return folder.absolute().parent in [cache_folder().absolute() / kind for kind in ("packed", "downloads")]


class _OpenFile:
    """A descriptor that closes when its last reader lets go. Positioned reads are safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@lru_cache(maxsize=_OPEN_SHARDS)
def _open_shard(folder: Path, file: str, inode: int) -> _OpenFile:
    """`inode` tells a mended shard from the damaged one that may still be open."""
    return _OpenFile(folder / file)


class PackedSet:
    """Random access to a folder of shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        if _is_cached(folder):
            keep_while_alive(folder, self)
        self.manifest = Manifest.read(folder)
        self.conversion = self.manifest.conversion
        self.span = Span(*self.manifest.span) if self.manifest.span else None
        self.pack_again: Callable[[Conversion], PackedSet] | None = None
        """For a set whose original files are at hand."""
        self._converted: dict[Conversion, PackedSet] = {}
        self.states = {shard.file: self._state(shard) for shard in self.manifest.shards}
        self.columns = read_columns(folder, self.manifest)
        self.has_image_checksums = "crc32" in self.columns
        self._name_ends = np.cumsum(self.columns["name_length"])
        self._shard_ends = np.cumsum([shard.count for shard in self.manifest.shards])

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSet, (self.folder,)

    def __len__(self) -> int:
        return self.manifest.count

    @cached_property
    def traits(self) -> Trait:
        """Those of any image."""
        return Trait(int(np.bitwise_or.reduce(self.columns.get("traits", 0))))

    def converted(self, wanted: Conversion) -> "PackedSet":
        """The same rows under another conversion. Without the original files, only the levels can change."""
        own, is_deep = self.conversion, self.traits & Trait.DEEP
        can_choose = self.traits & Trait.BANDED and self.pack_again
        wanted = Conversion((wanted.bands if can_choose else None) or own.bands, wanted.levels if is_deep else None)
        if wanted == own or not (self.pack_again or wanted.levels):
            return self
        if wanted not in self._converted:
            pack = self.pack_again(wanted) if self.pack_again else _Rescaled(self.folder, wanted.levels)
            if len(pack) != len(self):
                raise DataError(f"{self.manifest.origin} has other usable images under these bands. Open it with them.")
            pack.pack_again, self._converted[wanted] = self.pack_again, pack
        return self._converted[wanted]

    def name(self, row: int) -> str:
        end = self._name_ends[row]
        return self.columns["names"][end - self.columns["name_length"][row] : end].tobytes().decode()

    def shard_of(self, row: int) -> Shard:
        return self.manifest.shards[self._shard_ends.searchsorted(row, side="right")]

    def read(self, row: int) -> bytes:
        """An image's bytes. Every loader reads through this, so none can train on a damaged image."""
        shard, length = self.shard_of(row), int(self.columns["length"][row])
        try:
            file = _open_shard(self.folder, shard.file, self.states[shard.file].st_ino)
            data = os.pread(file.descriptor, length, int(self.columns["offset"][row]))
        except OSError as error:
            raise self.damaged(row, str(error.strerror)) from None
        if len(data) != length:
            raise self.damaged(row, "the shard is cut short")
        if self.has_image_checksums and zlib.crc32(data) != self.columns["crc32"][row]:
            raise self.damaged(row, "it does not match its checksum")
        return data

    def damaged(self, row: int, cause: str) -> DataError:
        """The error for a sample that has gone bad since it was packed."""
        return self._found(f"{self.folder / self.shard_of(row).file}: cannot read {self.name(row)!r}: {cause}")

    def verify(self, shards: Sequence[Shard] | None = None, indexes: bool = True) -> None:
        """Reads these shards, by default all, and names those that differ from what was packed."""
        if changed := damaged_files(self.folder, self.manifest.shards if shards is None else shards, indexes):
            raise self._found(f"{self.folder}: missing or not matching their checksums: {', '.join(changed)}")

    def _found(self, problem: str) -> DamagedSetError:
        if _is_cached(self.folder):
            with suppress(OSError):
                (self.folder / DAMAGE_MARK).touch()
        return _damage(self.folder, problem)

    def _state(self, shard: Shard) -> os.stat_result:
        path = self.folder / shard.file
        if not path.is_file():
            raise _damage(self.folder, f"{path} is missing")
        if (size := (state := path.stat()).st_size) != shard.bytes:
            fate = "truncated" if size < shard.bytes else "changed"
            raise _damage(self.folder, f"{path} is {fate}: it has {size:,} bytes and should have {shard.bytes:,}")
        return state


class _Rescaled(PackedSet):
    """Shards that were packed on another scale. Each deep image is brought to this one as it is read."""

    def __init__(self, folder: Path, levels: Levels | None) -> None:
        super().__init__(folder)
        stored, self.conversion = self.conversion, replace(self.conversion, levels=levels)
        traits = self.columns["traits"]
        self.columns["content_id"] = self.columns["content_id"] ^ marks(stored, traits) ^ marks(self.conversion, traits)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rescaled, (self.folder, self.conversion.levels)

    def read(self, row: int) -> bytes:
        data = super().read(row)
        return to_stored(data, None, self.conversion).data if self.columns["traits"][row] & Trait.DEEP else data
