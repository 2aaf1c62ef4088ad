"""What every reader returns: images by reference, with their names, labels and concepts."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_shards.errors import BrokenImageError
from data_shards.file_search import check_file_size, read_file
from data_shards.names import positions_of, union

_READ_AHEAD_BYTES = 2**18


class Member(NamedTuple):
    """An image inside an archive."""

    archive: str
    offset: int
    length: int


ImageReference = str | Member | np.ndarray
"""A file's path, a place in an archive, or uint8 pixels."""


class FilesBelow(Sequence[str]):
    """Whole paths, made when asked for: millions of them would take more memory than all else."""

    def __init__(self, folder: Path, names: Sequence[str]) -> None:
        self._prefix, self._names = f"{folder}/", names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._prefix + name for name in self._names[index]]
        return self._prefix + self._names[index]


@dataclass(frozen=True)
class Concepts:
    """Named concepts and their values: int8 [N, K], where -1 is unknown."""

    names: tuple[str, ...]
    groups: tuple[str, ...]
    values: np.ndarray

    @staticmethod
    def named(names: Sequence[str], values: np.ndarray) -> "Concepts":
        """A name of the form `group::value` puts its concept in that group."""
        groups = tuple(name.split("::")[0].strip() for name in names)
        return Concepts(tuple(names), groups, values.astype(np.int8, copy=False))

    @staticmethod
    def none(count: int) -> "Concepts":
        return Concepts.named((), np.empty((count, 0)))


@dataclass(frozen=True)
class Listing:
    """The images of a source, not yet read."""

    origin: str
    """The last parts of the folder that `names` are relative to, or the name of a set without files."""
    names: Sequence[str]
    images: Sequence[ImageReference]
    labels: np.ndarray
    class_names: tuple[str, ...]
    concepts: Concepts
    notes: tuple[str, ...] = ()
    originals: Mapping[int, int] = field(default_factory=dict)
    """For images that were copied out of a packed set: from a copy's content id to its original's."""

    @staticmethod
    def of_files(
        folder: Path,
        names: Sequence[str],
        labels: Sequence[int] | np.ndarray,
        class_names: Sequence[str],
        concepts: Concepts | None = None,
        notes: Sequence[str] = (),
    ) -> "Listing":
        """Files at the relative paths `names` below `folder`."""
        return Listing(
            origin_of(folder),
            [printable(name) for name in names],
            FilesBelow(folder, names),
            np.asarray(labels, np.int64),
            tuple(map(printable, class_names)),
            concepts or Concepts.none(len(names)),
            tuple(notes),
        )

    @staticmethod
    def joined(listings: Sequence["Listing"]) -> "Listing":
        """Several domains as one, with classes and concepts joined by name."""
        if len(listings) == 1:
            return listings[0]
        class_names = union(listing.class_names for listing in listings)
        concept_names = union(listing.concepts.names for listing in listings)
        labels, values = [], []
        groups: dict[str, str] = {}
        for listing in listings:
            # The appended entries serve the position -1.
            labels.append(np.array([*positions_of(listing.class_names, class_names), -1])[listing.labels])
            padded = np.pad(listing.concepts.values, ((0, 0), (0, 1)), constant_values=-1)
            values.append(padded.take(positions_of(concept_names, listing.concepts.names), axis=1))
            groups |= dict(zip(listing.concepts.names, listing.concepts.groups, strict=True))
        return Listing(
            " + ".join(listing.origin for listing in listings),
            [f"{origin}/{name}" for listing in listings for origin, name in listing.full_names()],
            [image for listing in listings for image in listing.images],
            np.concatenate(labels),
            class_names,
            Concepts(concept_names, tuple(groups[name] for name in concept_names), np.concatenate(values)),
            tuple(dict.fromkeys(note for listing in listings for note in listing.notes)),
            {copy: original for listing in listings for copy, original in listing.originals.items()},
        )

    def identified(self, content_ids: np.ndarray) -> np.ndarray:
        """The files' content ids, with each copy's replaced by its original's."""
        if not self.originals:
            return content_ids
        return np.array([self.originals.get(own, own) for own in content_ids.tolist()], np.uint64)

    def full_names(self) -> Iterable[tuple[str, str]]:
        """Each image's origin and name."""
        return ((self.origin, name) for name in self.names)


@dataclass(frozen=True)
class Source:
    """Something that was recognised as data. Making one is quick; its functions do the work."""

    identity: str
    read: Callable[[], Listing]
    files: Callable[[], Sequence[Path]] | None = None
    """The few files that decide the content, fetched if need be. With them the cache is checked without `read`."""
    packed: Callable[[], Path] | None = None
    """The folder of a source that is packed already, fetched if need be."""
    headings: Callable[[], Sequence[str]] | None = None
    """The names of a table's columns, or the numbers of a list's fields."""
    title: str = ""
    """What the user called it."""
    state: str | None = None
    """A digest of its files and labels, if another rank has just made one."""


def origin_of(folder: Path) -> str:
    """Enough of a folder's path to tell domains apart, and too little to tell whose machine it was on."""
    return printable("/".join(Path(os.path.normpath(folder.absolute())).parts[1:][-2:]))


def printable(name: str) -> str:
    """A file name as valid text, even if its bytes on disk are in an old encoding."""
    return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def load(image: ImageReference) -> bytes | np.ndarray:
    """The encoded bytes or the pixels behind a reference."""
    if isinstance(image, str):
        return read_file(image)
    if isinstance(image, np.ndarray):
        return image
    check_file_size(image.length)
    try:
        with Path(image.archive).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), image.length, image.offset)
    except OSError as error:
        raise BrokenImageError(f"{image.archive} cannot be read ({error.strerror})") from None


def request_from_disk(images: Iterable[ImageReference]) -> None:
    """Asks the system to start reading these files, so that many reads are under way instead of one at a time."""
    if not hasattr(os, "posix_fadvise"):
        return
    for image in images:
        if isinstance(image, str):
            with suppress(OSError, ValueError):  # `load` says what is wrong with the file
                descriptor = os.open(image, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    os.posix_fadvise(descriptor, 0, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(descriptor)
