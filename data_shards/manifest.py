"""The stored format: a folder of WebDataset tars, with a manifest and an index of every sample."""

import json
import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from data_shards.errors import DataError
from data_shards.storage import checksum, written_atomically

FORMAT = "conceptshift-shards"
VERSION = 1
MANIFEST_FILE = "manifest.json"
SAMPLES_FILE = "samples.safetensors"
REJECTED_FILE = "rejected.txt"
COLUMNS = ("label", "concepts", "content_id", "offset", "length", "size", "name_length")
_OPEN_SHARDS = 128
_MEND = "Copy or pack the set again."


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

    def write(self, folder: Path) -> None:
        with written_atomically(folder / MANIFEST_FILE) as file:
            file.write(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1).encode())

    @staticmethod
    def read(folder: Path) -> "Manifest":
        return Manifest.parse(folder / MANIFEST_FILE)

    @staticmethod
    def parse(path: Path) -> "Manifest":
        try:
            fields = json.loads(path.read_bytes())
            del fields["format"]
            if (version := fields.pop("version")) != VERSION:
                raise DataError(f"{path} has format version {version}; this release reads {VERSION}. Upgrade it.")
            manifest = Manifest(**{**fields, "shards": [Shard(**shard) for shard in fields["shards"]]})
            if outside := [shard.file for shard in manifest.shards if not re.fullmatch(r"shard-\d+\.tar", shard.file)]:
                raise DataError(f"{path} names {outside[0]!r}, which is not a shard of its own folder. {_MEND}")
        except DataError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is not a readable manifest ({error}). {_MEND}") from None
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


class _OpenFile:
    """A descriptor that closes when its last reader lets go. Positioned reads are safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@lru_cache(maxsize=_OPEN_SHARDS)
def _open_shard(folder: Path, shard: Shard) -> _OpenFile:
    return _OpenFile(folder / shard.file)


class PackedSet:
    """Random access to a folder of shards."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.manifest = Manifest.read(folder)
        for shard in self.manifest.shards:
            self._check_length(shard)
        path = folder / SAMPLES_FILE
        if not path.is_file() or checksum(path) != self.manifest.samples_sha256:
            raise DataError(f"{path} is missing or does not match its checksum. {_MEND}")
        try:
            self.columns = safetensors.numpy.load_file(path)
            self._name_ends = np.cumsum(self.columns["name_length"])
            self._shard_ends = np.cumsum([shard.count for shard in self.manifest.shards])
            self._check_agreement()
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError, IndexError):
            raise DataError(f"{folder / MANIFEST_FILE} does not agree with {SAMPLES_FILE}. {_MEND}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedSet, (self.folder,)

    def __len__(self) -> int:
        return self.manifest.count

    def name(self, row: int) -> str:
        end = self._name_ends[row]
        return self.columns["names"][end - self.columns["name_length"][row] : end].tobytes().decode()

    def shard_of(self, row: int) -> Shard:
        return self.manifest.shards[self._shard_ends.searchsorted(row, side="right")]

    def read(self, row: int) -> bytes:
        shard, length = self.shard_of(row), int(self.columns["length"][row])
        try:
            file = _open_shard(self.folder, shard)
            data = os.pread(file.descriptor, length, int(self.columns["offset"][row]))
        except OSError as error:
            raise self.damaged(row, str(error.strerror)) from None
        if len(data) != length:
            raise self.damaged(row, "the shard is cut short")
        return data

    def damaged(self, row: int, cause: str) -> DataError:
        """The error for a sample that has gone bad since it was packed."""
        return DataError(f"{self.folder / self.shard_of(row).file}: cannot read {self.name(row)!r}: {cause}. {_MEND}")

    def verify(self) -> None:
        """Reads every shard and index, and names all that differ from what was packed."""
        changed = []
        for shard in self.manifest.shards:
            tar = self.folder / shard.file
            for path, expected in ((tar, shard.sha256), (tar.with_suffix(".idx"), shard.index_sha256)):
                if not path.is_file() or checksum(path) != expected:
                    changed.append(path.name)
        if changed:
            raise DataError(f"{self.folder}: missing or not matching their checksums: {', '.join(changed)}. {_MEND}")

    def _check_length(self, shard: Shard) -> None:
        path = self.folder / shard.file
        if not path.is_file():
            raise DataError(f"{path} is missing. {_MEND}")
        if (size := path.stat().st_size) != shard.bytes:
            state = "truncated" if size < shard.bytes else "changed"
            raise DataError(f"{path} is {state}: it has {size:,} bytes and should have {shard.bytes:,}. {_MEND}")

    def _check_agreement(self) -> None:
        manifest = self.manifest
        counts = {len(self.columns[column]) for column in COLUMNS} | {self._shard_ends[-1], manifest.count}
        widths = {self.columns["concepts"].shape[1], len(manifest.concept_names), len(manifest.concept_groups)}
        if len(counts) > 1 or len(widths) > 1 or self.columns["label"].max() >= len(manifest.class_names):
            raise ValueError
