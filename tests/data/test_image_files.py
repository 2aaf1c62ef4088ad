import os
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms

from data_shards import DataError, find_images, load_image, open_images, pack
from data_shards.errors import BrokenImageError
from data_shards.file_search import MAX_FILE_BYTES
from data_shards.image_files import decode_stored, to_stored


def packed_pixels(path):
    images = open_images(str(path.parent))
    return np.asarray(images.image(0)).astype(int)


def test_a_good_jpeg_keeps_its_bytes(tmp_path, picture):
    picture(0).save(tmp_path / "a.jpg", progressive=True)
    picture(1).convert("L").save(tmp_path / "b.jpg")
    images = open_images(str(tmp_path))
    assert all(images.read(i) == (tmp_path / images.name(i)).read_bytes() for i in range(2))
    assert {images.image(i).mode for i in range(2)} == {"RGB"}


@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_and_its_tag_dropped(tmp_path, picture, orientation, turns):
    image, exif = picture(0, (64, 40)), Image.Exif()
    exif[0x112] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=95, subsampling=0)
    upright = np.rot90(np.asarray(image), turns).astype(int)
    assert np.abs(packed_pixels(tmp_path / "a.jpg") - upright).mean() < 2
    assert np.abs(np.asarray(load_image(tmp_path / "a.jpg")) - upright).mean() < 2
    assert 0x112 not in open_images(str(tmp_path)).image(0).getexif()


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.gif"), ("L", "a.png")])
def test_black_strokes_on_transparent_black_end_up_on_white(tmp_path, mode, name):
    strokes = np.eye(8, dtype=bool)
    if mode in ("P", "L"):
        image = Image.fromarray(strokes.astype(np.uint8))
        if mode == "P":
            image.putpalette([0, 0, 0, 1, 1, 1])
        image.save(tmp_path / name, transparency=0)
    else:
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(strokes.astype(np.uint8) * 255))
        image.save(tmp_path / name)
    for pixels in (packed_pixels(tmp_path / name), np.asarray(load_image(tmp_path / name))):
        assert (pixels[strokes] <= 1).all() and (pixels[~strokes] == 255).all()


@pytest.mark.parametrize(
    ("name", "format", "mode"),
    [
        ("a.jpg", "JPEG", "CMYK"),
        ("a.JPG", "PNG", "RGB"),
        ("a.webp", "WEBP", "RGB"),
        ("a.bmp", "BMP", "RGB"),
        ("a.tiff", "TIFF", "RGB"),
        ("a.gif", "GIF", "P"),
    ],
)
def test_other_formats_and_wrong_endings_give_the_same_picture(tmp_path, picture, name, format, mode):
    image = picture(0, (64, 64))
    image = image.convert(mode)
    image.save(tmp_path / name, format, **({} if format == "TIFF" else {"quality": 95, "lossless": True}))
    assert np.abs(packed_pixels(tmp_path / name) - np.asarray(image.convert("RGB"))).mean() < 2


def test_a_16_bit_scan_is_scaled_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 32896, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert packed_pixels(tmp_path / "a.png")[0, :, 0].tolist() == [0, 128, 255]


def test_max_side_shrinks_only_what_is_larger(tmp_path, picture):
    (source := tmp_path / "source").mkdir()
    picture(0, (200, 100)).save(source / "large.jpg")
    picture(1, (50, 20)).save(source / "small.jpg")
    images = pack(source, tmp_path / "out", max_side=50)
    assert {images.name(i): images.image(i).size for i in range(2)} == {"large.jpg": (50, 25), "small.jpg": (50, 20)}
    assert set(images.content_ids) == set(open_images(str(source)).content_ids)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_the_pixel_limit_is_checked_from_the_header(tmp_path, picture, encoded, side):
    data = bytearray(encoded(picture(0), "PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(DataError, match=r"huge\.png: more pixels than the limit of 64,000,000"):
        load_image(tmp_path / "huge.png")


def test_an_oversized_file_and_a_pipe_are_refused_unread(tmp_path):
    with (tmp_path / "big.jpg").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(DataError, match=r"big\.jpg: .* limit of 128 MiB\n.*pipe\.jpg: not a regular file"):
        open_images(str(tmp_path))


def test_find_images_skips_litter_and_survives_a_link_to_its_own_folder(tmp_path, write_images):
    write_images(tmp_path, ["b/x.JPG", "a.png", ".hidden/y.jpg", "__MACOSX/b/x.jpg", "b/._x.jpg", "@eaDir/z.jpg"])
    (tmp_path / "notes.txt").touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    assert find_images([tmp_path, tmp_path / "a.png"]) == [tmp_path / "a.png", tmp_path / "b" / "x.JPG"]
    with pytest.raises(DataError, match="nowhere does not exist"):
        find_images([tmp_path / "nowhere"])


@pytest.mark.parametrize("options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}])
def test_dali_decodes_whatever_packing_lets_through(picture, encoded, options):
    dali = pytest.importorskip("nvidia.dali")
    good, generator, stored = encoded(picture(0, (64, 48)), **options), np.random.default_rng(0), []
    for trial in range(150):
        damaged = bytearray(good)
        at = generator.integers(len(good)) if trial % 2 else len(good) - generator.integers(2, 24)
        damaged[at : at + (1, 2, 40)[trial % 3]] = (generator.bytes(1), b"\xff" + generator.bytes(1), b"")[trial % 3]
        try:
            stored.append(to_stored(bytes(damaged), None).data)
        except BrokenImageError:
            continue
    assert 20 < len(stored) < 150

    pipeline = dali.Pipeline(batch_size=len(stored), num_threads=1, device_id=None, prefetch_queue_depth=1)
    with pipeline:
        files = dali.fn.external_source(lambda: [np.frombuffer(data, np.uint8) for data in stored])
        pipeline.set_outputs(dali.fn.decoders.image(files))
    (decoded,) = pipeline.run()
    for i, data in enumerate(stored):
        np.testing.assert_allclose(decoded.at(i).astype(int), np.asarray(decode_stored(data)), atol=2)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_jpeg_is_decoded_at_the_smallest_scale_that_is_large_enough(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (tmp_path / "photos").mkdir()
    file = tmp_path / "photos/a.jpg"
    Image.new("RGB", (800, 400) if orientation == 1 else (400, 800), "teal").save(file, exif=exif)
    images = open_images(tmp_path / "photos")
    for least, size in [(None, (800, 400)), ((200, 50), (200, 100)), ((50, 101), (400, 200)), ((900, 9), (800, 400))]:
        assert load_image(file, least_size=least).size == images.image(0, least_size=least).size == size


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.heic"])
def test_a_wide_profile_is_converted_to_srgb(tmp_path, name):
    if name == "a.heic":
        pytest.importorskip("pillow_heif").register_heif_opener()
    # Adobe RGB (1998), by its published white, primaries and gamma.
    primaries = (0.64, 0.33, 1.0, 0.21, 0.71, 1.0, 0.15, 0.06, 1.0)
    profile = imagecodecs.cms_profile("rgb", whitepoint=(0.3127, 0.329, 1.0), primaries=primaries, gamma=563 / 256)
    Image.new("RGB", (16, 16), (150, 180, 90)).save(
        tmp_path / name, icc_profile=profile, **({} if name == "a.tif" else {"quality": 100})
    )
    to_linear_srgb = np.array([[1.3983, -0.3983, 0], [0, 1, 0], [0, -0.0429, 1.0429]])
    linear = to_linear_srgb @ (np.array([150, 180, 90]) / 255) ** (563 / 256)
    expected = 255 * np.where(linear > 0.0031308, 1.055 * linear.clip(0) ** (1 / 2.4) - 0.055, 12.92 * linear.clip(0))
    for pixels in (packed_pixels(tmp_path / name), np.asarray(load_image(tmp_path / name))):
        assert pixels[8, 8] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"rubbish"],
    ids=["srgb", "unusable"],
)
def test_a_profile_that_changes_nothing_keeps_the_bytes(tmp_path, picture, profile):
    picture(0).save(tmp_path / "a.jpg", icc_profile=profile)
    assert open_images(tmp_path).read(0) == (tmp_path / "a.jpg").read_bytes()


def test_a_missing_library_names_its_extra_and_is_not_skipped(tmp_path, picture, monkeypatch):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "b.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(DataError, match=r"b\.heic: Reading HEIC needs an extra: pip install 'conceptshift\[heic\]'"):
        open_images(tmp_path, skip_broken=True)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_sound_image_that_does_not_fit_says_that_memory_ran_out(tmp_path, name):
    Image.new("RGB", (4000, 4000)).save(tmp_path / name, progressive=True, compress_level=1)
    program = """
import resource, sys, psutil
from data_shards import load_image
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + int(sys.argv[2]) * 2**20,) * 2)
load_image(sys.argv[1])
"""
    room = "40" if name == "a.png" else "90"  # the JPEG's pixels fit, but not its decoder's coefficients
    result = subprocess.run([sys.executable, "-c", program, tmp_path / name, room], capture_output=True, text=True)
    assert f"{name}: memory ran out" in result.stderr.splitlines()[-1]
