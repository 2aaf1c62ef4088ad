"""Gets the true values out of images that are deeper than 8 bits, signed or float, which Pillow partly misreads."""

import io
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    EXTRASAMPLES,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
)

from data_shards.grey_levels import to_8_bits

_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_UNSIGNED, _SIGNED, _FLOAT = (1,), (2,), (3,)
_PREMULTIPLIED = (1,)
# Grey TIFFs by sample format and bits: Pillow's mode, then its raw modes for little- and big-endian files.
_GREY_TIFFS = {
    (_UNSIGNED, 16): ("I;16", "I;16", "I;16B"),
    (_SIGNED, 16): ("I", "I;16S", "I;16BS"),
    (_UNSIGNED, 32): ("I", "I;32S", "I;32BS"),
    (_SIGNED, 32): ("I", "I;32S", "I;32BS"),
    (_FLOAT, 32): ("F", "F;32F", "F;32BF"),
    (_FLOAT, 64): ("F", "F;64F", "F;64BF"),
}
_IN_NATIVE_ORDER = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF", "F;64BF": "F;64NF"}


class UnreadableLayoutError(Exception):
    """A sound file whose values Pillow cannot deliver."""


def _teach_pillow_the_grey_tiffs() -> None:
    """It has the decoders for all of them, but its table lists only some."""
    for (sample_format, bits), (mode, *raw_modes) in _GREY_TIFFS.items():
        for order, raw_mode in zip((TiffImagePlugin.II, TiffImagePlugin.MM), raw_modes, strict=True):
            for photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO):
                key = (order, photometric, sample_format, 1, (bits,), ())
                TiffImagePlugin.OPEN_INFO.setdefault(key, (mode, raw_mode))


_teach_pillow_the_grey_tiffs()


def reduce_depth(image: Image.Image) -> tuple[Image.Image, bool] | None:
    """A deep image, upright and in 8 bits, and whether it was rescaled or inverted. None for any other image."""
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith(("I", "F")) or (image.mode == "L" and tags.get(SAMPLEFORMAT) == _SIGNED):
        return _grey(image, tags)
    if isinstance(image, ImageFile.ImageFile) and _has_unread_16_bit_colour(image, tags):
        return _colour(image, tags)
    return None


def tiff_layout(data: bytes) -> str | None:
    """The samples of a TIFF in words, if the data has a TIFF's whole header."""
    try:
        tags, file = TiffImagePlugin.ImageFileDirectory_v2(data[:8]), io.BytesIO(data)
        file.seek(tags.next)
        with warnings.catch_warnings(action="error"):  # Pillow only warns of a header that is cut short
            tags.load(file)
        bits, kind = tags[BITSPERSAMPLE], tags.get(SAMPLEFORMAT, _UNSIGNED)[:1]
        words = {_UNSIGNED: "unsigned", _SIGNED: "signed", _FLOAT: "float"}[kind]
    except Exception:  # Pillow's parsers raise errors of many types on other files
        return None
    return f"{len(bits)} x {bits[0]}-bit {words} samples"


def _grey(image: Image.Image, tags: Mapping[int, Any]) -> tuple[Image.Image, bool]:
    if isinstance(image, TiffImagePlugin.TiffImageFile) and image.use_load_libtiff:
        # libtiff has already turned a compressed file's bytes round, and Pillow would do so again.
        _change_raw_mode(image, lambda mode: _IN_NATIVE_ORDER.get(mode, mode))
    values = np.asarray(_upright(image))
    if image.mode == "L":
        values = values.view(np.int8)
    elif image.mode == "I" and tags and tags.get(SAMPLEFORMAT, _UNSIGNED) == _UNSIGNED:
        values = values.view(np.uint32)
    pixels, rescaled = to_8_bits(values)
    inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO  # Pillow heeds this only up to 8 bits
    return Image.fromarray(255 - pixels if inverted else pixels), rescaled or inverted


def _has_unread_16_bit_colour(image: ImageFile.ImageFile, tags: Mapping[int, Any]) -> bool:
    if image.mode not in ("RGB", "RGBA") or not image.tile or image.fp is None:
        return False
    if image.format == "TIFF":
        return tags[BITSPERSAMPLE][0] == 16 and tags.get(EXTRASAMPLES) != _PREMULTIPLIED
    return image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B") or image.tile[0][::3] == ("ppm", ("RGB", 65535))


def _colour(image: ImageFile.ImageFile, tags: Mapping[int, Any]) -> tuple[Image.Image, bool]:
    """Pillow keeps the high byte of each colour. Told the opposite byte order, it gives the low one."""
    by_libtiff = getattr(image, "use_load_libtiff", False)
    is_little = sys.byteorder == "little" if by_libtiff else getattr(tags, "prefix", None) == TiffImagePlugin.II
    own, opposite = "LB" if is_little else "BL"
    high = _decoded_again(image, lambda mode: f"{mode.partition(';')[0]};16{own}")
    if image.tile[0].args == "LA;16B":  # it has no opposite, but its four bytes can pass for four channels
        low = np.asarray(_decoded_again(image, lambda _: "RGBA"))[..., 1:2]
    else:
        low = np.asarray(_decoded_again(image, lambda mode: f"{mode.partition(';')[0]};16{opposite}"))[..., :3]
    pixels = np.array(high)
    pixels[..., :3], rescaled = to_8_bits(pixels[..., :3].astype(np.uint16) << 8 | low)
    if rescaled and by_libtiff and tags.get(PLANAR_CONFIGURATION) == 2:  # there Pillow gives the high bytes both times
        raise UnreadableLayoutError("faint 16-bit colours in compressed planes")
    # At full range the pixels stay Pillow's own: it rounds a PPM's, and cuts the others'.
    return Image.fromarray(pixels) if rescaled or image.format == "PPM" else high, rescaled


def _decoded_again(image: ImageFile.ImageFile, change: Callable[[str], str]) -> Image.Image:
    assert image.fp is not None and image.format is not None
    image.fp.seek(0)
    twin = Image.open(io.BytesIO(image.fp.read()), formats=[image.format])
    twin.seek(image.tell())
    if image.format == "PPM":
        twin.tile = [twin.tile[0]._replace(codec_name="raw", args="RGB")]
    _change_raw_mode(twin, change)
    return _upright(twin)


def _change_raw_mode(image: ImageFile.ImageFile, change: Callable[[str], str]) -> None:
    def changed(args: Any) -> Any:
        return change(args) if isinstance(args, str) else (change(args[0]), *args[1:])

    image.tile = [tile._replace(args=changed(tile.args)) for tile in image.tile]


def _upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) or image
