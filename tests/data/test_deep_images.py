"""The files are written here byte by byte, or by a format's own library, so that no reader is its own witness."""

import json
import pickle
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis.extra.numpy import arrays
from hypothesis.strategies import sampled_from
from PIL import Image, UnidentifiedImageError

from data_shards import Conversion, DataError, load_image, open_images, pack
from data_shards.grey_levels import Span, to_8_bits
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
    yield "float colour.tif", tiff(COLOURS.astype("f4")), COLOURS
    yield "half.tif", tiff(RAMP.astype("f2"), ">"), RAMP
    for white in (255, 4095, 65535):
        grey, colours, solid = spread(RAMP, 0, white, "u2"), spread(COLOURS, 0, white, "u2"), np.full((8, 32), 65535)
        for name, values, expected in [("grey", grey, RAMP), ("colour", colours, COLOURS)]:
            yield f"{name} {white}.png", png(values), expected
            yield f"{name} {white}.ppm", ppm(values), expected
            yield f"{name} {white} alpha.png", png(np.dstack([values, solid])), expected
            yield f"{name} {white} turned.tif", tiff(values, orientation=3), np.rot90(expected, 2)
        for order in "<>":
            for layout in ({}, {"deflate": True}, {"planar": True}, {"planar": True, "deflate": True}):
                yield f"colour {white} {ord(order)} {''.join(layout)}.tif", tiff(colours, order, **layout), COLOURS


def test_every_kind_gives_the_same_picture_when_loaded_or_handed_over(tmp_path):
    wrong = []
    for name, data, pixels in cases():
        (tmp_path / name).write_bytes(data)
        readings = [load_image(tmp_path / name)]
        with suppress(UnidentifiedImageError), Image.open(tmp_path / name) as opened:
            readings += [upright_rgb(opened), upright_rgb(opened)]
        if not all(np.array_equal(one, np.broadcast_to(np.atleast_3d(pixels), (8, 32, 3))) for one in readings):
            wrong.append(name)
    assert not wrong


def test_values_that_are_no_numbers_leave_the_others_their_contrast():
    values = np.array([[np.nan, -np.inf, -2, 0.5, 3, np.inf]], "f4")
    assert to_8_bits(values, Span.of_image(values).levels()).tolist() == [[0, 0, 0, 128, 255, 255]]
    assert Span.of_image(values[:, :1]) is None


@given(sampled_from(["u2", "i2", "i4", "u4", "f4"]).flatmap(lambda dtype: arrays(dtype, 12, unique=True)))
def test_order_is_kept_and_there_is_contrast(values):
    values = np.sort(values[np.isfinite(values)])[None]
    pixels = to_8_bits(values, Span.of_image(values).levels())[0].astype(int)
    assert (np.diff(pixels) >= 0).all() and np.ptp(pixels) >= 31


def scans(folder, levels, dtype="u2", hot=None):
    """An image for each level, in a class of that name."""
    for level in levels:
        values = np.full((16, 16), level, dtype)
        if hot:
            values[3, 3] = values[:, 9] = hot
        (folder / str(level)).mkdir(parents=True)
        tifffile.imwrite(folder / str(level) / "a.tif", values)
    return folder


def tones(images):
    return {images.class_names[label]: images.image(i).getpixel((0, 0))[0] for i, label in enumerate(images.labels)}


@pytest.mark.parametrize("hot", [None, 65535])
def test_a_set_has_one_scale_whatever_its_hot_pixels(tmp_path, hot):
    images = pack(scans(tmp_path / "in", [6000, 12000], hot=hot), tmp_path / "out")
    assert tones(images) == {"6000": round(6000 * 255 / 16383), "12000": round(12000 * 255 / 16383)}
    assert json.loads((tmp_path / "out/manifest.json").read_text())["levels"] == [0, 16383]
    assert load_image(tmp_path / "in/6000/a.tif", images.packs[0].conversion).getpixel((0, 0)) == (93, 93, 93)


def test_a_small_bright_object_counts_and_one_odd_image_in_hundreds_does_not():
    values = np.full((500, 500), 100, "u2")
    values[7:9, 7:9] = 3000
    assert Span.of_image(values) == (100, 3000, True)
    assert Span.of_set([Span(0, 4000, True)] * 200 + [Span(0, 65535, True)]).levels() == (0, 4095)


@pytest.mark.parametrize("packed", [False, True])
def test_domains_share_a_scale_in_any_order_and_take_a_models(tmp_path, packed):
    specs = [scans(tmp_path / "dim", [3000, 6000]), scans(tmp_path / "bright", [9000, 12000])]
    if packed:
        specs = [pack(spec, spec.with_suffix(".shards")).packs[0].folder for spec in specs]
    expected = {str(level): pytest.approx(level * 255 / 16383, abs=0.5 + packed) for level in (3000, 6000, 9000, 12000)}
    assert tones(open_images(specs)) == tones(open_images(specs[::-1])) == expected

    alone = open_images(specs[0]).subset([1, 0])
    converted = pickle.loads(pickle.dumps(alone.converted(Conversion(levels=(0, 16383)))))
    assert tones(alone)["6000"] == 187 and tones(converted)["6000"] == expected["6000"]
    assert [converted.name(i) for i in range(2)] == [alone.name(i) for i in range(2)]
    # Features are stored by content id, so other pixels need another, and the same pixels the same.
    assert not set(converted.content_ids) & set(alone.content_ids)
    assert set(converted.content_ids) < set(open_images(specs).content_ids)


def test_shards_that_are_packed_again_are_put_on_one_scale(tmp_path):
    parts = [
        pack(scans(tmp_path / name, levels), tmp_path / f"{name}.shards")
        for name, levels in [("a", [3000, 6000]), ("b", [12000])]
    ]
    joined = pack([part.packs[0].folder for part in parts], tmp_path / "out")
    assert tones(joined) == {str(level): pytest.approx(level * 255 / 16383, abs=1) for level in (3000, 6000, 12000)}


def test_another_instrument_keeps_its_scale_unless_one_is_chosen(tmp_path, caplog):
    specs = [scans(tmp_path / "floats", [0.2, 0.6], "f4"), scans(tmp_path / "counts", [6000, 12000])]
    assert tones(open_images(specs)) == {"0.2": 51, "0.6": 153, "6000": 93, "12000": 187}
    assert "each set keeps its own" in caplog.text
    chosen = open_images(specs, conversion=Conversion(levels=(0, 30000)))
    assert tones(chosen) == {"0.2": 0, "0.6": 0, "6000": 51, "12000": 102}


def test_no_data_values_are_not_measured(tmp_path):
    values = spread(RAMP, 0, 1, "f4")
    values[:4, :4] = -9999
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    assert np.array_equal(np.asarray(open_images(tmp_path).image(0))[..., 0], np.where(values < 0, 0, RAMP))


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("i2", -32768),
        ("i2", -9999),
        ("i2", -30000),
        ("i2", 32767),
        ("f4", -9999),
        ("f4", np.finfo("f4").min),
        ("f4", 1e20),
    ],
)
def test_an_untagged_fill_is_not_measured(tmp_path, dtype, fill):
    values = np.pad(spread(RAMP, -1000, 1040, dtype), 6, constant_values=fill)
    tifffile.imwrite(tmp_path / "a.tif", values)
    images = open_images(tmp_path)
    assert images.packs[0].conversion.levels == (-1000, 1040)
    assert np.array_equal(np.asarray(images.image(0))[6:-6, 6:-6, 0], RAMP)


def test_air_and_plain_white_are_no_fill_and_an_empty_tile_has_no_values():
    assert Span.of_image(np.pad(RAMP.astype("i2"), 6, constant_values=-1000)) == (-1000, 255, True)
    assert Span.of_image(np.pad(np.zeros((8, 8), "u2"), 6, constant_values=65535)) == (0, 65535, True)
    assert Span.of_image(np.full((8, 8), -32768, "i2")) is None


BANDS = np.broadcast_to(np.arange(10, 140, 10, dtype="u1"), (8, 9, 13))
PAGES = np.moveaxis(BANDS, 2, 0)
GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("values", "options", "bands", "expected"),
    [
        (PAGES[:3], {"imagej": True, "metadata": {"axes": "CYX"}}, None, (10, 20, 30)),
        (PAGES[:2], GREY, None, (10, 20, 0)),
        (PAGES[:3], {"imagej": True, "metadata": {"axes": "ZYX"}}, None, "3 pages"),
        (PAGES[:3], {"imagej": True, "metadata": {"axes": "ZYX"}}, [2], (20, 20, 20)),
        (PAGES, GREY, None, "13 pages"),
        (PAGES, GREY | {"planarconfig": "separate", "compression": "lzw"}, [4, 3, 2], (40, 30, 20)),
        (BANDS, GREY | {"planarconfig": "contig"}, None, "13 bands; keep one for grey or three"),
        (BANDS, GREY | {"planarconfig": "contig"}, [14], "13 bands"),
        (BANDS, GREY | {"planarconfig": "contig"}, [13, 1, 2], (130, 10, 20)),
        (BANDS[..., :3], GREY | {"planarconfig": "contig"}, None, (10, 20, 30)),
        (BANDS[..., :3], {"photometric": "rgb"}, [8, 4, 3], (10, 20, 30)),
        (BANDS[..., :4], {"photometric": "rgb", "extrasamples": ["unassalpha"]}, None, (10, 20, 30)),
        (BANDS[..., :4], {"photometric": "rgb", "extrasamples": ["unassalpha"]}, [4, 1, 2], (40, 10, 20)),
        (BANDS[..., :4] * np.uint8([1, 1, 1, 0]), {"photometric": "rgb"}, None, (255, 255, 255)),
        (np.full((8, 9, 4), [51, 51, 51, 51], "u1"), {"photometric": "rgb", "extrasamples": [1]}, None, (255,) * 3),
        (np.stack([BANDS[..., :3], BANDS[..., 3:6]]), {"photometric": "rgb"}, None, "2 pages; keep one with"),
        (np.stack([BANDS[..., :3], BANDS[..., 3:6]]), {"photometric": "rgb"}, [2], (40, 50, 60)),
    ],
)
def test_bands_and_pages(tmp_path, values, options, bands, expected):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    if isinstance(expected, str):
        with pytest.raises(DataError, match=f"a.tif: it has {expected}.* --bands"):
            open_images(tmp_path, conversion=Conversion(bands))
        return
    images = open_images(tmp_path, conversion=Conversion(bands))
    assert images.image(0).getpixel((1, 1)) == load_image(tmp_path / "a.tif", Conversion(bands)).getpixel((1, 1))
    assert images.image(0).getpixel((1, 1)) == expected and images.image(0).size == (9, 8)


def test_pages_written_one_by_one_are_colours_and_a_preview_is_not(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for page in (PAGES[5, :4, :4], *PAGES[:3]):
            file.write(page)
    assert load_image(tmp_path / "a.tif").getpixel((1, 1)) == (10, 20, 30)


@pytest.mark.parametrize("name", ["a.dcm", "IM000001"])
@pytest.mark.parametrize(
    ("values", "kind", "tags", "levels", "expected"),
    [
        (spread(RAMP, 0, 4095, "u2"), "MONOCHROME2", {}, (0, 4095), RAMP),
        (spread(RAMP, 0, 4095, "u2"), "MONOCHROME1", {}, (0, 4095), 255 - RAMP),
        (
            spread(RAMP, 0, 1020, "u2"),
            "MONOCHROME2",
            {"RescaleSlope": 2, "RescaleIntercept": -1000},
            (-1000, 1040),
            RAMP,
        ),
        (COLOURS.astype("u1"), "RGB", {}, None, COLOURS),
    ],
)
def test_dicom(tmp_path, name, values, kind, tags, levels, expected):
    pydicom = pytest.importorskip("pydicom")
    scan = pydicom.Dataset()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, kind, 12 if values.itemsize == 2 else 8)
    scan.update(tags)
    scan.compress(pydicom.uid.RLELossless)
    scan.save_as(tmp_path / name, enforce_file_format=True)
    images = open_images(tmp_path)
    assert images.packs[0].conversion.levels == levels
    assert np.array_equal(images.image(0), np.broadcast_to(np.atleast_3d(expected), (8, 32, 3)))
