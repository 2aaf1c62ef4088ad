"""Turns whatever an image file holds into upright, opaque, 8-bit sRGB pixels."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from data_shards.colour_profiles import to_srgb
from data_shards.conversion import USUAL, Conversion, Levels, Trait
from data_shards.deep_images import (
    LEVELS_KEY,
    MAX_PIXELS,
    PNG_BIT_DEPTH_AT,
    Values,
    check_pixel_count,
    orientation_of,
    read_values,
    values_in,
)
from data_shards.errors import BrokenImageError, DataError, NoMemoryError, import_extra
from data_shards.file_search import read_file
from data_shards.grey_levels import Span, to_8_bits

JPEG_QUALITY = 95

# Named formats only: Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF")
_LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")
_HEIC_START = re.compile(rb".{4}ftyp(he[iv][cxms]|m[is]f1(?!.{0,32}avi[fs]))", re.DOTALL)
_JPEG_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


@dataclass(frozen=True)
class StoredImage:
    """An image as a shard holds it: a JPEG or PNG that every decoder reads alike."""

    data: bytes
    extension: str
    width: int
    height: int
    traits: int = 0


@dataclass(frozen=True)
class _Decoded:
    pixels: Image.Image
    traits: int = 0
    levels: Levels | None = None
    format: str | None = None
    is_as_in_file: bool = False


def load_image(
    path: Path | str,
    conversion: Conversion = USUAL,
    least_size: tuple[int, int] | None = None,
    data: bytes | None = None,
) -> Image.Image:
    """An image file as RGB, by the same rules and limits as `pack`. Given its `data`, `path` only names it.

    With `least_size`, an upright width and height, a JPEG may come at a half, quarter or eighth of its size.
    """
    try:
        with _telling_the_cause():
            return _decode(read_file(path) if data is None else data, conversion, least_size).pixels.convert("RGB")
    except BrokenImageError as error:
        raise DataError(f"{path}: {error}. Mend the file or leave it out.") from None
    except DataError as error:
        raise type(error)(f"{path}: {error}") from None


def upright_rgb(image: Image.Image, conversion: Conversion = USUAL) -> Image.Image:
    """An image that is already open, by the same rules as `load_image`."""
    try:
        with _telling_the_cause():
            # Pillow would load only the first page and the high bytes, so a file that it has yet to load is read anew.
            if getattr(image, "tile", None) and not image.tell() and (file := getattr(image, "fp", None)):
                file.seek(0)
                if values := read_values(file.read(), conversion.bands):
                    return _from_values(values, conversion).pixels.convert("RGB")
            values = values_in(image)
            return (_from_values(values, conversion) if values else _from_picture(image)).pixels.convert("RGB")
    except BrokenImageError as error:
        raise DataError(f"The image cannot be used: {error}.") from None


def measure(data: bytes, bands: tuple[int, ...] | None) -> Span | None:
    """The values of a deep image. None for any other."""
    with _telling_the_cause():
        values = read_values(data, bands)
        return Span.of_image(values.bands) if values and values.bands.dtype != np.uint8 else None


def to_stored(image: bytes | np.ndarray, max_side: int | None, conversion: Conversion = USUAL) -> StoredImage:
    """Decodes an image in full, and keeps its bytes if they need no change."""
    with _telling_the_cause():
        decoded = _decode(image, conversion) if isinstance(image, bytes) else _Decoded(Image.fromarray(image))
        pixels, file = decoded.pixels, io.BytesIO()
        if max_side and max(pixels.size) > max_side:
            pixels.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
        elif isinstance(image, bytes) and decoded.is_as_in_file and _every_decoder_reads(pixels, image):
            return StoredImage(image, "jpg" if decoded.format == "JPEG" else "png", *pixels.size)
        pixels.info.clear()
        if decoded.format in _LOSSY_FORMATS:
            pixels.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0)
            return StoredImage(file.getvalue(), "jpg", *pixels.size, decoded.traits)
        texts = PngImagePlugin.PngInfo()
        if decoded.levels:
            texts.add_text(LEVELS_KEY, " ".join(map(repr, decoded.levels)))
        pixels.save(file, "PNG", compress_level=3, pnginfo=texts)
        return StoredImage(file.getvalue(), "png", *pixels.size, decoded.traits)


def decode_stored(data: bytes, least_size: tuple[int, int] | None = None) -> Image.Image:
    """The RGB pixels of an image from a shard, which needs no further care."""
    with _telling_the_cause():
        image = Image.open(io.BytesIO(data), formats=("JPEG", "PNG"))
        if least_size:
            image.draft(None, least_size)
        _load(image)
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _telling_the_cause() -> Iterator[None]:
    try:
        yield
    except (BrokenImageError, DataError):
        raise
    except MemoryError:
        raise NoMemoryError from None
    except Image.DecompressionBombError:
        raise BrokenImageError(f"more pixels than the limit of {MAX_PIXELS:,}") from None
    except UnidentifiedImageError:
        raise BrokenImageError(f"not an image in a known format ({', '.join(_FORMATS)}, DICOM)") from None
    except Exception as error:  # decoders raise errors of many types on damaged files
        raise BrokenImageError(f"damaged ({' '.join(str(error).split()) or type(error).__name__})") from None


def _decode(data: bytes, conversion: Conversion, least_size: tuple[int, int] | None = None) -> _Decoded:
    with warnings.catch_warnings(action="ignore"):  # damaged EXIF is harmless, and the pixel limit is our own
        if values := read_values(data, conversion.bands):
            return _from_values(values, conversion)
        if _HEIC_START.match(data):
            import_extra("pillow_heif", "heic", "HEIC").register_heif_opener()
        Image.init()
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
        check_pixel_count(*image.size)
        if least_size and image.format in ("JPEG", "MPO"):
            image.draft(None, least_size[::-1] if orientation_of(image) in range(5, 9) else least_size)
        return _from_picture(image)


def _load(image: Image.Image) -> None:
    try:
        image.load()
    except (OSError, RuntimeError, ValueError):
        # Decoders that run out of memory report a broken stream. If that was the cause, this raises MemoryError.
        np.empty((*image.size, 8), np.uint8)
        raise


def _from_picture(image: Image.Image) -> _Decoded:
    _load(image)
    upright = ImageOps.exif_transpose(image) if orientation_of(image) in range(2, 9) else image
    coloured = to_srgb(upright, image.info.get("icc_profile"))
    pixels = _opaque(coloured)
    return _Decoded(pixels, 0 if coloured is upright else Trait.RECOLOURED, None, image.format, pixels is image)


def _from_values(values: Values, conversion: Conversion) -> _Decoded:
    bands, traits, levels = values.bands, values.traits, None
    if bands.dtype != np.uint8:
        levels = conversion.levels or (Span.of_image(bands) or Span(0, 0, True)).levels()
        bands = to_8_bits(bands, levels)
        is_flattened = not np.ptp(bands) and np.fmin.reduce(values.bands, None) < np.fmax.reduce(values.bands, None)
        traits |= Trait.DEEP | (Trait.FLATTENED if is_flattened else 0)
    if bands.shape[2] == 2:
        bands = np.pad(bands, ((0, 0), (0, 0), (0, 1)))
    image = Image.fromarray(np.ascontiguousarray(bands[..., 0] if bands.shape[2] == 1 else bands))
    if values.alpha is not None:
        image.putalpha(Image.fromarray(to_8_bits(values.alpha, (0, 1))))
    image.getexif()[ExifTags.Base.Orientation] = values.orientation
    image.info["icc_profile"] = values.profile
    picture = _from_picture(image)
    return _Decoded(picture.pixels, traits | picture.traits, levels)


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _every_decoder_reads(image: Image.Image, data: bytes) -> bool:
    """Pillow forgives faults of structure at which DALI stops, such as a wrong checksum or a missing end."""
    if image.format == "JPEG":
        return _has_sound_jpeg_segments(data)
    if image.format != "PNG" or data[PNG_BIT_DEPTH_AT] != 8 or not data.endswith(_PNG_END):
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
