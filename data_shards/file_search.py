"""Finding image files and reading their bytes."""

import math
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from data_shards.errors import BrokenImageError, DataError

MAX_FILE_BYTES = 128 * 2**20
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm avif heic heif dcm dicom".split()  # noqa: SIM905
)
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or an archiver."""
    return name.startswith(".") or name.casefold() in _LITTER


def is_image_name(name: str) -> bool:
    """Whether a name ends like an image's."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk_files(folder: Path, deepest: float = math.inf, in_order: bool = True) -> Iterator[str]:
    """The files below a folder, as relative paths, without litter. Links are followed, but not in circles."""

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(path)) in above or len(above) > deepest:
            return
        try:
            with os.scandir(path) as scan:
                for entry in sorted(scan, key=lambda entry: entry.name) if in_order else scan:
                    if is_litter(entry.name):
                        continue
                    if entry.is_dir():
                        yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
                    else:
                        yield prefix + entry.name
        except OSError as error:
            raise DataError(f"Cannot read the folder {path}: {error.strerror}.") from None

    return walk(str(folder), "", frozenset())


def images_among(folder: Path, files: Sequence[str]) -> list[str]:
    """The files that are named like images. If none is, the DICOM files, which scanners give no ending."""
    return [name for name in files if is_image_name(name)] or [name for name in files if _is_scan(folder / name)]


def _is_scan(path: Path) -> bool:
    if path.name.upper() == "DICOMDIR" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        from data_shards.deep_images import is_dicom  # only now, as it imports NumPy

        return is_dicom(file.read(256))


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images anywhere below the given folders, each once."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            inside = [path / name for name in images_among(path, list(walk_files(path)))]
            if not inside:
                raise DataError(f"{path} holds no images. Their names must end in {', '.join(IMAGE_SUFFIXES)}.")
            found += inside
        elif path.exists():
            found.append(path)
        else:
            raise DataError(f"{path} does not exist. Give an image or a folder of images.")
    return list(dict.fromkeys(found))


def read_file(path: Path | str) -> bytes:
    """An image file's bytes, if its size is within the limit."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files costs more than the call
        if not stat.S_ISREG(status.st_mode):
            raise BrokenImageError("not a regular file")
        check_file_size(status.st_size)
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except FileNotFoundError:
        raise BrokenImageError("missing") from None
    except (OSError, ValueError) as error:
        raise BrokenImageError(f"cannot be read ({getattr(error, 'strerror', error)})") from None


def check_file_size(size: int) -> None:
    """Refuses an image by its size in bytes, before any of it is read."""
    if size == 0:
        raise BrokenImageError("empty file")
    if size > MAX_FILE_BYTES:
        raise BrokenImageError(f"{size / 2**20:,.0f} MiB, above the limit of {MAX_FILE_BYTES // 2**20} MiB")
