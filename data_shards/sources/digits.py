"""MNIST, USPS, SVHN and MNIST-M as their makers distribute them, with the eleven digit concepts."""

import bz2
import gzip
import math
import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError
from data_shards.sources.download import download
from data_shards.sources.listing import Concepts, Listing, Source
from data_shards.sources.lists import read_list

CLASS_NAMES = tuple("0123456789")
# The table of Xu et al. (2025), "Concept-Based Unsupervised Domain Adaptation": the digits that show each concept.
DIGITS_WITH_CONCEPT = {
    "Ring": "0689",
    "Line": "12457",
    "Arc": "25",
    "Corner": "23457",
    "Top-Curve": "2",
    "Semicircles": "3",
    "Triangle": "4",
    "Bottom-Curve": "5",
    "Top-Line": "6",
    "Wedge": "8",
    "Bottom-Line": "9",
}


def digit_concepts(labels: np.ndarray) -> Concepts:
    """The concepts of these digits."""
    table = np.array([[digit in digits for digits in DIGITS_WITH_CONCEPT.values()] for digit in CLASS_NAMES])
    return Concepts.named(list(DIGITS_WITH_CONCEPT), table[labels])


def digit_listing(origin: str, pixels: np.ndarray, labels: np.ndarray, numbers: np.ndarray | None = None) -> Listing:
    """Digits held in an array, named by their place in it."""
    if len(pixels) != len(labels) or not np.isin(labels, range(10)).all():
        raise ValueError(f"{len(pixels):,} images need as many labels, each a digit")
    names = [f"{number:05d}.png" for number in (range(len(labels)) if numbers is None else numbers)]
    labels = labels.astype(np.int64)
    return Listing(origin, names, list(pixels), labels, CLASS_NAMES, digit_concepts(labels))


@dataclass(frozen=True)
class DigitFiles:
    """A digit set that comes as one or two files for each part."""

    name: str
    files: dict[str, tuple[str, ...]]
    parse: Callable[..., tuple[np.ndarray, np.ndarray]]
    published: Callable[[], dict[str, tuple[str, str]]]
    """Each file's address and MD5 sum."""

    def holds(self, folder: Path) -> bool:
        return any(self._find(folder, name) for names in self.files.values() for name in names)

    def part_of(self, file: Path) -> str | None:
        """The part that one of the set's files belongs to."""
        return next(
            (part for part, names in self.files.items() if any(file.name in _spellings(n) for n in names)), None
        )

    def source(self, folder: Path, part: str, _: Sequence[Path] = ()) -> Source:
        def files() -> list[Path]:
            return [self._find(folder, name) or self._download(folder, name) for name in self.files[part]]

        def read() -> Listing:
            paths = files()
            try:
                return digit_listing(f"{self.name}:{part}", *self.parse(*paths))
            except (OSError, EOFError, ValueError, KeyError, IndexError, struct.error, zlib.error) as error:
                named = " and ".join(map(str, paths))
                raise DataError(f"Cannot read {named} as {self.name.upper()} ({error}). Get a fresh copy.") from None

        return Source(f"{folder.resolve()}:{part}", read, files)

    def _find(self, folder: Path, name: str) -> Path | None:
        places = (folder / inner / spelling for inner in ("", "raw", "MNIST/raw") for spelling in _spellings(name))
        return next((path for path in places if path.is_file()), None)

    def _download(self, folder: Path, name: str) -> Path:
        url, md5 = self.published()[name]
        return download(url, folder / name, ("md5", md5))


def _spellings(name: str) -> list[str]:
    """A file's name, also when unpacked, and with the dot that some mirrors of MNIST write."""
    unpacked = name.removesuffix(".gz").removesuffix(".bz2")
    return [name, unpacked, name.replace("-idx", ".idx"), unpacked.replace("-idx", ".idx")]


def _unpacked(path: Path) -> bytes:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    return bz2.decompress(data) if data.startswith(b"BZh") else data


def _parse_idx(path: Path, dimensions: int) -> np.ndarray:
    data = _unpacked(path)
    magic, *shape = struct.unpack_from(f">{dimensions + 1}I", data)
    values = np.frombuffer(data, np.uint8, offset=4 * (dimensions + 1))
    if magic != 0x800 + dimensions or len(values) != math.prod(shape):
        raise ValueError(f"{path.name} is cut short or is not an idx file")
    return values.reshape(shape)


def _parse_mnist(images: Path, labels: Path) -> tuple[np.ndarray, np.ndarray]:
    return _parse_idx(images, 3), _parse_idx(labels, 1)


def _parse_usps(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """LIBSVM text, with labels from 1 to 10 and values from -1 to 1."""
    from io import BytesIO

    from sklearn.datasets import load_svmlight_file

    values, labels = load_svmlight_file(BytesIO(_unpacked(path)), n_features=256, zero_based=False)
    return np.rint((values.toarray().clip(-1, 1) + 1) * 127.5).astype(np.uint8).reshape(-1, 16, 16), labels - 1


def _parse_svhn(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """A MATLAB file, with the sample axis last and the label 10 for the digit 0."""
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        arrays = loadmat(path)
    except MatReadError as error:
        raise ValueError(error) from None
    return np.ascontiguousarray(arrays["X"].transpose(3, 0, 1, 2), np.uint8), arrays["y"].ravel() % 10


# torchvision keeps the addresses and sums up to date.
def _published_mnist() -> dict[str, tuple[str, str]]:
    from torchvision.datasets import MNIST

    return {name: (MNIST.mirrors[0] + name, md5) for name, md5 in MNIST.resources}


def _published_usps_and_svhn() -> dict[str, tuple[str, str]]:
    from torchvision import datasets

    entries = [*datasets.USPS.split_list.values(), *datasets.SVHN.split_list.values()]
    return {name: (url, md5) for url, name, md5 in entries}


MNIST = DigitFiles(
    "mnist",
    {
        "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
        "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
    },
    _parse_mnist,
    _published_mnist,
)
USPS = DigitFiles("usps", {"train": ("usps.bz2",), "test": ("usps.t.bz2",)}, _parse_usps, _published_usps_and_svhn)
SVHN = DigitFiles(
    "svhn",
    {part: (f"{part}_32x32.mat",) for part in ("train", "test", "extra")},
    _parse_svhn,
    _published_usps_and_svhn,
)


def holds_mnist_m(folder: Path) -> bool:
    """Whether a folder has MNIST-M's label lists."""
    return any((folder / f"mnist_m_{part}_labels.txt").is_file() for part in ("train", "test"))


def mnist_m_part_of(path: Path) -> str | None:
    """The part that one of MNIST-M's lists or image folders belongs to."""
    parts = {f"mnist_m_{part}{ending}": part for part in ("train", "test") for ending in ("", "_labels.txt")}
    return parts.get(path.name) if holds_mnist_m(path.parent) else None


def mnist_m_source(folder: Path, part: str, _: Sequence[Path] = ()) -> Source:
    """A folder of images and a list of their digits."""
    labels_file = folder / f"mnist_m_{part}_labels.txt"

    def read() -> Listing:
        listing = read_list(labels_file, [folder / f"mnist_m_{part}"])
        if not set(listing.class_names) <= set(CLASS_NAMES) or (listing.labels < 0).any():
            raise DataError(f"{labels_file} must give each image a digit from 0 to 9.")
        labels = np.array([int(name) for name in listing.class_names])[listing.labels]
        return replace(listing, labels=labels, class_names=CLASS_NAMES, concepts=digit_concepts(labels))

    return Source(f"{folder.resolve()}:{part}", read)
