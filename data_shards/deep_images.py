"""Reads the true values of images that are more than a picture: deep, of several bands or pages, or DICOM."""

import io
import logging
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from data_shards.conversion import BANDS_FLAG, Trait
from data_shards.errors import BrokenImageError, import_extra

MAX_PIXELS = 64_000_000
LEVELS_KEY = "conceptshift levels"
"""A text in the PNG that a deep image became, so that any copy of it still tells which values it stands for."""
PNG_BIT_DEPTH_AT = 24
_MOST_VALUES = 4 * MAX_PIXELS
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_DEEP_PPM = re.compile(rb"P6\s+(\d+)\s+(\d+)\s+65535\s")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB, _YCBCR = 0, 1, 2, 6
_PREMULTIPLIED, _STRAIGHT = (1,), (2,)
_NO_DATA_TAG = 42113

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs what it mends, and raises what it cannot


@dataclass(frozen=True)
class Values:
    """One to three bands as [height, width, bands], not yet upright. Only uint8 is on a known scale."""

    bands: np.ndarray
    traits: Trait
    alpha: np.ndarray | None = None
    orientation: int = 1
    profile: bytes | None = None


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def check_pixel_count(width: int, height: int, bands: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise BrokenImageError(f"more pixels than the limit of {MAX_PIXELS:,}")
    if width * height * bands > _MOST_VALUES:
        raise BrokenImageError(f"more values in its bands and pages than the limit of {_MOST_VALUES:,}")


def read_values(data: bytes, bands: tuple[int, ...] | None) -> Values | None:
    """None, after a look at the header, for a picture that Pillow reads rightly."""
    if is_dicom(data):
        return _dicom(data, bands)
    if data.startswith(_TIFF_STARTS):
        return _tiff(data, bands)
    if data.startswith(b"\x89PNG") and data[PNG_BIT_DEPTH_AT : PNG_BIT_DEPTH_AT + 1] == b"\x10":
        return _deep_png(data)
    if header := _DEEP_PPM.match(data):  # Pillow would cut its colours to 8 bits
        check_pixel_count(*(size := (int(header[1]), int(header[2]))))
        values = np.frombuffer(data, ">u2", 3 * math.prod(size), header.end())
        return Values(values.reshape(*size[::-1], 3), Trait(0))
    if data.startswith((b"P2", b"P5", b"Pf")) or (data.startswith(b"\x89PNG") and LEVELS_KEY.encode() in data[:200]):
        image = Image.open(io.BytesIO(data), formats=("PNG", "PPM"))
        check_pixel_count(*image.size)
        return values_in(image)
    return None


def values_in(image: Image.Image) -> Values | None:
    """The values of a deep image that Pillow holds."""
    if LEVELS_KEY in image.info:
        black, white = map(float, image.info[LEVELS_KEY].split())
        values = black + np.asarray(image, np.float64) * ((white - black) / 255)
        is_whole = white - black >= 255 and black.is_integer() and white.is_integer()
        return Values(np.atleast_3d(np.rint(values) if is_whole else values), Trait(0))
    if image.mode.startswith(("I", "F")):
        return Values(np.atleast_3d(np.asarray(image)), Trait(0), orientation=orientation_of(image))
    return None


def orientation_of(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _deep_png(data: bytes) -> Values:
    import imagecodecs

    image = Image.open(io.BytesIO(data), formats=["PNG"])
    check_pixel_count(*image.size)
    values = np.atleast_3d(imagecodecs.png_decode(data))
    colours = 3 if values.shape[2] > 2 else 1
    alpha = values[..., colours] / 65535 if values.shape[2] > colours else None
    orientation = orientation_of(image) if "exif" in image.info else 1
    return Values(values[..., :colours], Trait(0), alpha, orientation, image.info.get("icc_profile"))


def _tiff(data: bytes, bands: tuple[int, ...] | None) -> Values | None:
    import tifffile

    with tifffile.TiffFile(io.BytesIO(data)) as file:
        # Previews and the levels of a pyramid are smaller than the picture itself.
        largest = max(file.series, key=lambda one: one.keyframe.imagewidth * one.keyframe.imagelength)
        page = largest.keyframe
        series = [one for one in file.series if one is largest or not _is_preview(one.keyframe, page)]
        area, samples = page.imagewidth * page.imagelength, page.samplesperpixel
        planes = sum(one.size // (one.keyframe.imagewidth * one.keyframe.imagelength) for one in series)
        check_pixel_count(page.imagewidth, page.imagelength, planes)
        is_colour = page.photometric in (_RGB, _YCBCR)
        is_plain = page.bitspersample <= 8 and page.dtype is not None and page.dtype.kind in "ub"
        has_no_bands = samples == 1 or page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
        if is_plain and planes == samples and has_no_bands and page.offset == file.pages.first.offset:
            return None
        if any(one.keyframe.shape != page.shape for one in series):  # pages of several sizes cannot be colours
            series = [series[_chosen(len(series), bands, "pages", most=1)[0]]]
            page, bands = series[0].keyframe, None
            area, samples = page.imagewidth * page.imagelength, page.samplesperpixel
            is_colour = page.photometric in (_RGB, _YCBCR)
        stack = np.concatenate([_as_pages(one.asarray(maxworkers=1), one.axes, samples) for one in series])
        assert stack[0].size == area * samples
        if stack.dtype == bool or page.bitspersample < 8:
            stack = stack.astype(np.uint8) * np.uint8(255 // (2**page.bitspersample - 1))
        has_alpha = samples == (4 if is_colour else 2) and page.extrasamples[:1] in (_PREMULTIPLIED, _STRAIGHT)
        is_sequence = bool(set(largest.axes) & set("ZT"))
        values, alpha, traits = _colours(stack, bands, is_colour, has_alpha, is_sequence)
        if alpha is not None and page.extrasamples[:1] == _PREMULTIPLIED:
            values = np.minimum(values / np.where(alpha, alpha, 1)[..., None], _whole(values)).astype(values.dtype)
        if _NO_DATA_TAG in page.tags and values.dtype != np.uint8:
            values = np.where(values == page.nodata, np.nan, values)
        if page.photometric == _WHITE_IS_ZERO:
            values = _inverted(values, page.bitspersample)
        profile = None if bands else page.iccprofile
        return Values(values, traits, alpha, int(page.tags.valueof("Orientation", 1)), profile)


def _is_preview(page: Any, picture: Any) -> bool:
    return page.is_reduced or page.is_mask or 2 * page.imagewidth <= picture.imagewidth + 1


def _as_pages(values: np.ndarray, axes: str, samples: int) -> np.ndarray:
    """[pages, height, width, samples]"""
    last = [axes.index(axis) for axis in "YXS" if axis in axes]
    values = np.moveaxis(values, last, range(-len(last), 0))
    return values.reshape(-1, *values.shape[-len(last) :][:2], samples)


def _dicom(data: bytes, bands: tuple[int, ...] | None) -> Values:
    pydicom = import_extra("pydicom", "dicom", "DICOM")
    scan = pydicom.dcmread(io.BytesIO(data))
    if "Rows" not in scan:
        raise BrokenImageError("a DICOM file without an image")
    frames = int(scan.get("NumberOfFrames") or 1)
    check_pixel_count(scan.Columns, scan.Rows, frames * scan.SamplesPerPixel)
    try:
        stack, kind = scan.pixel_array, scan.PhotometricInterpretation
    except RuntimeError:  # no decoder took it
        syntax = scan.file_meta.TransferSyntaxUID.name
        raise BrokenImageError(f"a DICOM file whose {syntax} cannot be decoded; export it uncompressed") from None
    if kind == "PALETTE COLOR":
        stack = pydicom.pixels.apply_color_lut(stack, scan)
    stack = stack.reshape(frames, scan.Rows, scan.Columns, -1)
    is_colour = stack.shape[3] > 1
    stored, _, traits = _colours(stack, bands, is_colour, has_alpha=False, is_sequence=True)
    values = _inverted(stored, scan.get("BitsStored", 0)) if kind == "MONOCHROME1" else stored
    if 0 < (bits := scan.get("BitsStored", 0)) < 8:
        values = values * np.uint8(255 // (2**bits - 1))
    if "ModalityLUTSequence" in scan or (scan.get("RescaleSlope", 1), scan.get("RescaleIntercept", 0)) != (1, 0):
        values = pydicom.pixels.apply_modality_lut(values, scan)
    if isinstance(padding := scan.get("PixelPaddingValue"), int) and values.dtype != np.uint8:
        values = np.where(stored == padding, np.nan, values)
    return Values(values, traits)


def _whole(values: np.ndarray) -> int:
    return 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max


def _inverted(values: np.ndarray, bits: int) -> np.ndarray:
    return {"u": 2**bits - 1, "i": -1, "f": 1}[values.dtype.kind] - values


def _colours(
    stack: np.ndarray, bands: tuple[int, ...] | None, is_colour: bool, has_alpha: bool, is_sequence: bool
) -> tuple[np.ndarray, np.ndarray | None, Trait]:
    """The bands to show of [pages, height, width, samples], and the opacity from 0 to 1 if there is one."""
    pages, height, width, samples = stack.shape
    traits = Trait.BANDED if pages * samples > 1 else Trait(0)
    if pages > 1:
        traits |= Trait.RECOLOURED
        if is_colour:
            stack, bands = stack[_chosen(pages, bands, "pages", most=1)], None
        else:
            stack = stack.transpose(1, 2, 0, 3).reshape(1, height, width, -1)
            chosen = _chosen(stack.shape[3], bands, "pages", is_clear=not is_sequence)
            return stack[0][..., chosen], None, traits
    values, colours = stack[0], 3 if is_colour else 1
    # A choice among many bands is not meant for an ordinary picture that lacks them.
    if samples == 1 or (bands and max(bands) > samples and samples == colours + has_alpha):
        bands = None
    if bands or not (is_colour or has_alpha):
        return values[..., _chosen(samples, bands, "bands")], None, traits
    if has_alpha:
        alpha = values[..., -1] / _whole(values)
        # Near infrared is often tagged as opacity. Real opacity is mostly whole, or it draws in a single ink.
        if 2 * (alpha == 1).sum() >= (alpha > 0).sum() or not np.ptp(values[..., :colours]):
            return values[..., :colours], alpha, traits
    return values[..., :colours], None, traits | (Trait.RECOLOURED | Trait.BAND_LEFT_OUT if samples > colours else 0)


def _chosen(count: int, bands: tuple[int, ...] | None, noun: str, most: int = 3, is_clear: bool = True) -> list[int]:
    """Up to three bands are the colours, in order. Among more, or among slices, only the user can choose."""
    if bands is None and count <= most and is_clear:
        return list(range(count))
    if bands is None or len(bands) > most or max(bands) > count:
        how = "one for grey or three for red, green and blue" if most > 1 else "one"
        raise BrokenImageError(f"it has {count} {noun}; keep {how} with {BANDS_FLAG}, counted from 1")
    return [band - 1 for band in bands]
