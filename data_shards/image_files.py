"""Finding image files and turning whatever they hold into upright, opaque, 8-bit pixels."""

import io
import os
import re
import stat
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from data_shards.deep_images import UnreadableLayoutError, reduce_depth, tiff_layout
from data_shards.errors import DataError

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 128 * 2**20
JPEG_QUALITY = 95

# Named formats only: Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF")
# HEIC cannot be decoded, but a phone's photos should be reported, not passed over in silence.
IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for suffix in "jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm avif heic heif".split()  # noqa: SIM905
)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_HOW_TO_SAVE = "save it as a PNG, or as a grey or an 8-bit TIFF"
_PNG_BIT_DEPTH_AT = 24
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}


class BrokenImageError(Exception):
    """Why an image cannot be used. The caller knows which image it is."""


@dataclass(frozen=True)
class StoredImage:
    """An image as a shard holds it: a JPEG or PNG that every decoder reads alike."""

    data: bytes
    extension: str
    width: int
    height: int
    rescaled: bool = False
    """Whether the values had a range of their own, or were inverted, on their way to 8 bits."""


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system or an archiver."""
    return name.startswith(".") or name.casefold() in _LITTER


def is_image_name(name: str) -> bool:
    """Whether a name ends like an image's."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def walk_files(folder: Path) -> Iterator[str]:
    """The files below a folder, as sorted relative paths, without litter. Links are followed, but not in circles."""

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[str]:
        if (real := os.path.realpath(path)) in above:
            return
        try:
            with os.scandir(path) as scan:
                entries = sorted((entry for entry in scan if not is_litter(entry.name)), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"Cannot read the folder {path}: {error.strerror}.") from None
        for entry in entries:
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name

    return walk(str(folder), "", frozenset())


def find_images(paths: Iterable[Path]) -> list[Path]:
    """The given files, and the images anywhere below the given folders, each once."""
    found: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            inside = [path / name for name in walk_files(path) if is_image_name(name)]
            if not inside:
                raise DataError(f"{path} holds no images. Their names must end in {', '.join(IMAGE_SUFFIXES)}.")
            found += inside
        elif path.exists():
            found.append(path)
        else:
            raise DataError(f"{path} does not exist. Give an image or a folder of images.")
    return list(dict.fromkeys(found))


def load_image(path: Path | str, least_size: tuple[int, int] | None = None) -> Image.Image:
    """An image file as RGB, by the same rules and limits as `pack`.

    With `least_size`, an upright width and height, a JPEG may come at a half, quarter or eighth of its size.
    """
    try:
        return _decode(read_file(path), least_size)[0].convert("RGB")
    except BrokenImageError as error:
        raise DataError(f"{path}: {error}. Mend the file or leave it out.") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    """An image that is already open, by the same rules as `load_image`."""
    try:
        return _upright_8_bit(image)[0].convert("RGB")
    except UnreadableLayoutError as error:
        raise DataError(f"The image is a TIFF of {error}, which cannot be read; {_HOW_TO_SAVE}.") from None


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


def to_stored(image: bytes | np.ndarray, max_side: int | None) -> StoredImage:
    """Decodes an image in full, and keeps its bytes if they need no change."""
    if isinstance(image, np.ndarray):
        pixels, source_format, plain, rescaled = Image.fromarray(image), "PNG", False, False
    else:
        pixels, source_format, plain, rescaled = _decode(image)
    if max_side and max(pixels.size) > max_side:
        pixels.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    elif plain and isinstance(image, bytes):
        return StoredImage(image, "jpg" if source_format == "JPEG" else "png", *pixels.size)
    pixels.info.clear()
    file = io.BytesIO()
    if source_format in _LOSSY_FORMATS:
        pixels.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
        return StoredImage(file.getvalue(), "jpg", *pixels.size)
    pixels.save(file, "PNG", compress_level=3)
    return StoredImage(file.getvalue(), "png", *pixels.size, rescaled)


def decode_stored(data: bytes, least_size: tuple[int, int] | None = None) -> Image.Image:
    """The RGB pixels of an image from a shard, which needs no further care."""
    image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
    if least_size:
        image.draft(None, least_size)
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")


def _decode(data: bytes, least_size: tuple[int, int] | None = None) -> tuple[Image.Image, str, bool, bool]:
    """Returns the pixels, the file's format, whether the file holds exactly those, and whether they were rescaled."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # damaged EXIF is harmless, and the pixel limit is checked below
            image = Image.open(io.BytesIO(data), formats=_known_formats())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if least_size and image.format in ("JPEG", "MPO"):
                lies_on_its_side = image.getexif().get(ExifTags.Base.Orientation, 1) in range(5, 9)
                image.draft(None, least_size[::-1] if lies_on_its_side else least_size)
            pixels, rescaled = _upright_8_bit(image)
    except Image.DecompressionBombError:
        raise BrokenImageError(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except UnreadableLayoutError as error:
        raise BrokenImageError(f"a TIFF of {error}, which cannot be read; {_HOW_TO_SAVE}") from None
    except UnidentifiedImageError:
        if layout := tiff_layout(data):
            raise BrokenImageError(f"a TIFF of {layout}, which cannot be read; {_HOW_TO_SAVE}") from None
        if data[4:8] == b"ftyp":
            raise BrokenImageError("a HEIC photo or a video; export it as JPEG") from None
        raise BrokenImageError(f"not an image in a known format ({', '.join(_FORMATS)})") from None
    except Exception as error:  # Pillow's decoders raise errors of many types on damaged files
        raise BrokenImageError(f"damaged ({error})") from None
    return pixels, image.format or "", pixels is image and _every_decoder_reads(image, data), rescaled


def _every_decoder_reads(image: Image.Image, data: bytes) -> bool:
    """Pillow forgives faults of structure at which DALI stops, such as a wrong checksum or a missing end."""
    if image.format == "JPEG":
        return _has_sound_jpeg_segments(data)
    if image.format != "PNG" or data[_PNG_BIT_DEPTH_AT] != 8 or not data.endswith(_PNG_END):
        return False
    try:
        Image.open(io.BytesIO(data), formats=["PNG"]).verify()
    except (OSError, SyntaxError):
        return False
    return not getattr(image, "is_animated", False)


def _has_sound_jpeg_segments(data: bytes) -> bool:
    """Whether each segment starts where the last one ended, up to the end marker."""
    position = 2
    while (marker := data[position : position + 2]) != b"\xff\xd9":
        if not _JPEG_MARKER.match(marker):
            return False
        position += 2 + int.from_bytes(data[position + 2 : position + 4], "big")
        if marker == b"\xff\xda":  # compressed data runs to the next marker
            following = _JPEG_MARKER.search(data, position)
            position = following.start() if following else len(data)
    return True


def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _upright_8_bit(image: Image.Image) -> tuple[Image.Image, bool]:
    """Opaque RGB or grey, which is `image` itself if that needs no change; and whether it was rescaled."""
    if reduced := reduce_depth(image):
        return _opaque(reduced[0]), reduced[1]
    image.load()
    turned = image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)
    return _opaque(ImageOps.exif_transpose(image) if turned else image), False


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L") else image.convert("RGB")
