"""The files are written here byte by byte, so that Pillow is not its own witness."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import sampled_from
from PIL import Image

from data_shards import DataError, load_image, open_images
from data_shards.grey_levels import to_8_bits
from data_shards.image_files import upright_rgb

RAMP = np.arange(256).reshape(8, 32)
COLOURS = np.dstack([RAMP, RAMP[::-1], RAMP // 2])


def tiff(values, order="<", deflate=False, white_is_zero=False, planar=False, orientation=1):
    height, width, channels = np.atleast_3d(values).shape
    planes = np.moveaxis(values, 2, 0) if planar else [values]
    strips = [plane.astype(values.dtype.newbyteorder(order)).tobytes() for plane in planes]
    strips = [zlib.compress(strip) for strip in strips] if deflate else strips
    tags = {
        256: [width],
        257: [height],
        258: [8 * values.itemsize] * channels,
        259: [8 if deflate else 1],
        262: [2 if channels > 1 else 0 if white_is_zero else 1],
        273: np.cumsum([8, *map(len, strips[:-1])]).tolist(),
        274: [orientation],
        277: [channels],
        278: [height],
        279: list(map(len, strips)),
        284: [2 if planar else 1],
        339: [" uif".index(values.dtype.kind)] * channels,
    }
    body, entries = b"".join(strips), b""
    body += bytes(len(body) % 2)
    for tag, numbers in tags.items():
        data = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(data) > 4:
            body, data = body + data, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), data)
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return header + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    height, width, channels = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def ppm(values):
    return b"P%d 32 8 65535\n" % (5 if values.ndim == 2 else 6) + values.astype(">u2").tobytes()


def spread(levels, black, white, dtype):
    values = black + levels * ((white - black) / 255)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


def cases():
    ranges = [
        *(("u2", 0, white) for white in (255, 1023, 4095, 65535)),
        ("u2", 31744, 35839),  # CT, stored with an offset
        ("i2", -1000, 2000),
        ("i4", 0, 255),
        ("i4", -(2**31), 2**31 - 1),
        ("u4", 0, 2**32 - 1),
        *(("f4", black, white) for black, white in [(0, 1), (0, 255), (-1, 1), (0, 1e-3), (0, 7.5), (-3e38, 3e38)]),
        ("f8", 0, 1),
    ]
    for dtype, black, white in ranges:
        for order in "<>":
            for deflate in (False, True):
                values, name = spread(RAMP, black, white, dtype), f"{dtype} {black} {white} {ord(order)} {deflate}"
                yield f"{name}.tif", tiff(values, order, deflate), RAMP
                yield f"{name} negative.tif", tiff(values, order, deflate, white_is_zero=True), 255 - RAMP
    yield "int8.tif", tiff((RAMP - 128).astype("i1")), RAMP
    yield "negative.tif", tiff(RAMP.astype("u1"), white_is_zero=True), 255 - RAMP
    yield "faint.png", png(60 + RAMP % 60), 60 + RAMP % 60
    for white in (255, 4095, 65535):
        grey, colours, solid = spread(RAMP, 0, white, "u2"), spread(COLOURS, 0, white, "u2"), np.full((8, 32), 65535)
        for name, values, expected in [("grey", grey, RAMP), ("colour", colours, COLOURS)]:
            yield f"{name} {white}.png", png(values), expected
            yield f"{name} {white}.ppm", ppm(values), expected
            yield f"{name} {white} alpha.png", png(np.dstack([values, solid])), expected
            yield f"{name} {white} turned.tif", tiff(values, orientation=3), np.rot90(expected, 2)
        for order in "<>":
            for layout in ({}, {"deflate": True}, {"planar": True}):
                yield f"colour {white} {ord(order)} {''.join(layout)}.tif", tiff(colours, order, **layout), COLOURS


def test_every_kind_gives_the_same_picture_when_packed_loaded_or_handed_over(tmp_path, caplog):
    expected = {}
    for name, data, pixels in cases():
        (tmp_path / name).write_bytes(data)
        expected[name] = np.broadcast_to(np.atleast_3d(pixels), (8, 32, 3))
    images = open_images(str(tmp_path))
    assert len(images) == len(expected) and "scaled by their own values" in caplog.text
    wrong = []
    for row in range(len(images)):
        name = images.name(row)
        with Image.open(tmp_path / name) as opened:
            readings = images.image(row), load_image(tmp_path / name), upright_rgb(opened), upright_rgb(opened)
        if not all(np.array_equal(reading, expected[name]) for reading in readings):
            wrong.append(name)
    assert not wrong


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([257 * 40, 257 * 70], "u2"), [40, 70]),
        (np.array([257 * 100, 257 * 101], "u2"), [100, 101]),
        (np.array([0.2, 0.6], "f4"), [51, 153]),
    ],
)
def test_an_image_on_the_full_scale_is_not_stretched(values, expected):
    pixels, rescaled = to_8_bits(values)
    assert pixels.tolist() == expected and not rescaled


def test_values_that_are_no_numbers_leave_the_others_their_contrast():
    values = np.array([np.nan, -np.inf, -2, 0.5, 3, np.inf], "f4")
    assert to_8_bits(values)[0].tolist() == [0, 0, 0, 128, 255, 255]
    assert to_8_bits(values[:1])[0].tolist() == [0]


@given(sampled_from(["u2", "i2", "i4", "u4", "f4"]).flatmap(lambda dtype: arrays(dtype, 12, unique=True)))
def test_order_is_kept_and_an_image_that_loses_values_has_contrast(values):
    values = np.sort(values[np.isfinite(values)])
    pixels = to_8_bits(values)[0].astype(int)
    assert (np.diff(pixels) >= 0).all()
    assert len(set(pixels)) == len(values) or np.ptp(pixels) >= 32


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tiff(COLOURS.astype("f4")), "3 x 32-bit float samples"),
        (tiff(RAMP.astype("f2"), ">"), "1 x 16-bit float samples"),
        (tiff(COLOURS.astype("u2"), deflate=True, planar=True), "faint 16-bit colours"),
    ],
    ids=["float colour", "half", "planes"],
)
def test_a_sound_tiff_that_cannot_be_read_is_not_called_damaged(tmp_path, data, cause):
    (tmp_path / "scan.tif").write_bytes(data)
    with pytest.raises(DataError, match=rf"scan\.tif: a TIFF of {cause}.*save it as"):
        load_image(tmp_path / "scan.tif")
