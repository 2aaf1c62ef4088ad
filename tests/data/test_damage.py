import hashlib
import json
import shutil

import pytest
import safetensors.numpy

from data_shards import DataError, damage, manifest, open_images, pack


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if "lock" not in path.name}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def spoil_image(images, row):
    held, row = images.locate(row)
    flip(held.folder / held.shard_of(row).file, held.columns["offset"][row] + held.columns["length"][row] - 5)


def as_version_1(folder):
    columns = safetensors.numpy.load_file(folder / "samples.safetensors")
    del columns["crc32"]
    (folder / "samples.safetensors").write_bytes(data := safetensors.numpy.save(columns))
    fields = json.loads((folder / "manifest.json").read_text())
    fields |= {"version": 1, "samples_sha256": hashlib.sha256(data).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(fields))


HARMS = {
    "delete": lambda path: path.unlink(),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:60]),
    "zero": lambda path: path.write_bytes(bytes(64) + path.read_bytes()[64:]),
}
FILES = ["shard-00000.tar", "shard-00000.idx", "samples.safetensors", "manifest.json"]


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", FILES)
def test_packing_again_mends_any_file(pets, tmp_path, file, harm):
    out = tmp_path / "out"
    before = pack(pets, out, shard_size=2, workers=1)
    whole, pixels, other = files_of(out), before.read(0), (out / "shard-00001.tar").stat()
    HARMS[harm](out / file)
    with pytest.raises(DataError, match=file.partition(".")[0]):
        open_images(str(out)).packs[0].verify()
    assert pack(pets, out, shard_size=2, workers=1).read(0) == pixels
    assert files_of(out) == whole
    assert not file.startswith("shard") or (out / "shard-00001.tar").stat().st_ino == other.st_ino


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", FILES)
def test_a_damaged_cache_is_packed_again(pets, file, harm):
    held = open_images(str(pets)).packs[0]
    whole = files_of(held.folder)
    HARMS[harm](held.folder / file)
    if file.endswith("idx"):  # only `inspect` and other programs read it
        with pytest.raises(DataError, match="Run the command again"):
            held.verify()
    assert len(open_images(str(pets))) == 4 and files_of(held.folder) == whole


def test_mending_keeps_the_record_of_skipped_images(pets, tmp_path):
    (pets / "cat/page.jpg").write_text("<html>")
    images = pack(pets, out := tmp_path / "out", shard_size=2, workers=1, skip_broken=True)
    whole = files_of(out)
    spoil_image(images, 0)
    pack(pets, out, shard_size=2, workers=1, skip_broken=True)
    assert files_of(out) == whole


@pytest.mark.parametrize("harm", HARMS)
def test_another_set_is_not_overwritten_for_having_lost_its_manifest(pets, tmp_path, harm):
    pack(pets, out := tmp_path / "out")
    HARMS[harm](out / "manifest.json")
    before = files_of(out)
    with pytest.raises(DataError, match="another packed set"):
        pack(pets / "cat", out)
    assert files_of(out) == before


def test_resuming_does_not_keep_a_shard_that_went_bad_meanwhile(pets, tmp_path):
    (pets / "cat/empty.jpg").touch()
    with pytest.raises(DataError):
        pack(pets, tmp_path / "out")
    flip(tmp_path / "out/shard-00000.tar", 2000)
    pack(pets, tmp_path / "out", skip_broken=True)
    pack(pets, tmp_path / "fresh", skip_broken=True)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


@pytest.mark.parametrize("version", [1, 2])
def test_one_flipped_bit_is_refused_at_opening_and_is_not_packed_anew(pets, tmp_path, version):
    images = pack(pets, out := tmp_path / "out", shard_size=1, workers=1)
    if version == 1:
        as_version_1(out)
    assert open_images(str(out)).fingerprint == images.fingerprint
    spoil_image(images, 2)
    for use in (lambda: open_images(str(out)), lambda: pack(out, tmp_path / "anew")):
        with pytest.raises(DataError, match=r"checksums: shard-00002\.tar\. .*repeat its pack command"):
            use()


@pytest.fixture
def shards_read(monkeypatch):
    """Makes every set a large one, and lists the shards that are read in full."""
    read, checksum = [], manifest.checksum
    monkeypatch.setattr(damage, "CHECKED_AT_OPENING", 1)
    monkeypatch.setattr(
        manifest, "checksum", lambda path: (path.suffix == ".tar" and read.append(path)) or checksum(path)
    )
    return read


def test_a_large_set_is_not_read_in_full_at_opening(photos, tmp_path, shards_read):
    images = open_images(str(shutil.copytree(photos.packs[0].folder, tmp_path / "copy")))
    assert len(shards_read) == 1
    spoil_image(images, 25)
    with pytest.raises(DataError, match=r"shard-00002\.tar"):
        open_images(str(tmp_path / "copy")).read(25)


def test_a_large_set_of_version_1_is_read_in_full_once(photos, tmp_path, shards_read):
    as_version_1(copy := shutil.copytree(photos.packs[0].folder, tmp_path / "copy"))
    images = [open_images(str(copy)) for _ in range(2)][-1]
    assert len(shards_read) == 5
    spoil_image(images, 25)
    with pytest.raises(DataError, match=r"shard-00002\.tar"):
        open_images(str(copy))


def test_damage_that_only_a_loader_meets_is_mended_at_the_next_start(pets, monkeypatch):
    monkeypatch.setattr(damage, "CHECKED_AT_OPENING", 0)
    good = (images := open_images(str(pets))).read(1)
    spoil_image(images, 1)
    with pytest.raises(DataError, match=r"its checksum\. Run the command again"):
        open_images(str(pets)).read(1)
    assert open_images(str(pets)).read(1) == good


def test_only_the_damaged_file_of_a_downloaded_set_is_fetched_again(photos, server):
    shutil.copytree(photos.packs[0].folder, server.folder / "set")
    spoil_image(open_images(server.url + "/set/"), 13)
    assert open_images(server.url + "/set/").read(13) == photos.read(13)
    assert [path for path, count in server.requests.items() if count > 1 and "shard" in path] == [
        "/set/shard-00001.tar"
    ]
