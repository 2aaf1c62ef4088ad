import gzip
import io
import os
import shutil
import tarfile

import pytest
import webdataset

from data_shards import DataError, check_spec, open_images, pack


@pytest.fixture
def theirs(server, picture):
    """Two shards by the webdataset library, with the same keys in both."""
    for shard in range(2):
        with webdataset.TarWriter(str(server.folder / f"part-{shard:02d}.tar")) as writer:
            for i in range(3):
                writer.write({"__key__": str(i), "jpg": picture(3 * shard + i), "cls": 3 * shard + i, "txt": "caption"})
    return server.folder


THEIR_LABELS = {f"part-{shard:02d}.tar/{i}.jpg": (str(3 * shard + i), {}) for shard in range(2) for i in range(3)}


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


@pytest.mark.parametrize("pattern", ["", "/part-{00..01}.tar", "/part-*.tar"])
def test_shards_by_folder_and_pattern(theirs, contents, pattern):
    assert contents(open_images(f"served{pattern}", root=theirs.parent)) == THEIR_LABELS


def test_a_compressed_shard(theirs):
    (theirs / "one.tgz").write_bytes(gzip.compress((theirs / "part-00.tar").read_bytes()))
    assert open_images(str(theirs / "one.tgz")).fingerprint == open_images(str(theirs / "part-00.tar")).fingerprint


def test_shards_by_url_are_retried_and_fetched_once(theirs, server, contents):
    for file in theirs.iterdir():
        os.utime(file, (1e9, 1e9))
    server.faults += [503, "cut"]
    assert contents(open_images(server.url + "/part-{00..01}.tar?token=abc")) == THEIR_LABELS
    assert server.requests == {"/part-00.tar?token=abc": 3, "/part-01.tar?token=abc": 1}
    server.faults += ["cut"] * 2  # only the headers are read
    assert contents(open_images(server.url + "/part-{00..01}.tar?token=abc")) == THEIR_LABELS
    assert server.requests.total() == 6


@pytest.mark.parametrize("spec", ["/a.tar", "/set/"])
def test_a_set_that_was_replaced_on_its_server_is_fetched_again(server, tmp_path, picture, encoded, caplog, spec):
    for label in "12":
        tar = write_tar(server.folder / "a.tar", [("a.jpg", encoded(picture(0))), ("a.cls", label.encode())])
        shutil.rmtree(server.folder / "set", ignore_errors=True)
        pack(tar, server.folder / "set")
        assert open_images(server.url + spec).class_names == (label,)
    server.faults.append(503)
    assert open_images(server.url + spec).class_names == ("2",) and "last downloaded" in caplog.text
    server.faults.append(404)
    with pytest.raises(DataError, match="HTTP 404"):
        open_images(server.url + spec)


def test_a_failed_download_says_why_and_hides_the_token(server):
    with pytest.raises(DataError, match=r"absent\.tar: HTTP 404") as caught:
        open_images(server.url + "/absent.tar?token=secret")
    assert "secret" not in str(caught.value) and server.requests.total() == 1


def test_a_shard_truncated_on_the_server_is_fetched_again_once_mended(theirs, server):
    whole = (theirs / "part-00.tar").read_bytes()
    (theirs / "part-00.tar").write_bytes(whole[:3000])
    with pytest.raises(DataError, match=r"part-00\.tar is truncated"):
        open_images(server.url + "/part-00.tar")
    (theirs / "part-00.tar").write_bytes(whole)
    assert len(open_images(server.url + "/part-00.tar")) == 3


def test_our_own_set_by_url_by_pattern_and_repacked(photos, server, contents, tmp_path):
    folder = shutil.copytree(photos.packs[0].folder, server.folder / "set")
    fetched = open_images(server.url + "/set/")
    fetched.packs[0].verify()
    assert fetched.fingerprint == photos.fingerprint == pack(folder, tmp_path / "again").fingerprint
    assert contents(open_images(f"{folder}/shard-0000{{0..1}}.tar")) == contents(photos.subset(range(20)))


@pytest.mark.parametrize("spec", ["pipe:touch {}", "file://{}", "$(touch {}).tar", "x-{{0..1}}.tar; touch {}"])
def test_a_spec_never_runs_a_command(tmp_path, spec):
    with pytest.raises(DataError):
        open_images(spec.format(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("part-{00..02}.tar", r"missing, such as .*part-02\.tar"),
        ("part-{0..99999999999}.tar", "limit of 100,000 shards"),
        ("part-{00..01.tar", "unbalanced braces"),
    ],
)
def test_a_bad_pattern_is_refused(theirs, pattern, message):
    with pytest.raises(DataError, match=message):
        check_spec(pattern, theirs)


def test_members_are_paired_by_key_even_when_apart(tmp_path, picture, encoded, contents):
    a, b = encoded(picture(0)), encoded(picture(1))
    members = [
        ("a.v2.jpg", a),
        ("b.input.jpg", b),
        ("a.v2.cls", b"4\n"),
        ("b.json", b'{"label": "owl"}'),
        ("b.pkl", b"x"),
    ]
    images = open_images(write_tar(tmp_path / "t.tar", members))
    assert contents(images) == {"t.tar/a.v2.jpg": ("4", {}), "t.tar/b.input.jpg": ("owl", {})}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a.jpg", "b.jpg", "a.cls"], r"'b\.jpg' has no label"),
        (["a.jpg", "a.cls", "b.cls"], "'b' has a label but no image"),
        (["a.jpg", "a.jpg"], r"'a\.jpg' twice"),
        (["a.jpg", "a.mask.png", "a.cls"], "'a' has two images"),
        (["../a.jpg"], "leaves the data folder"),
    ],
)
def test_an_incomplete_sample_is_named(tmp_path, picture, encoded, names, message):
    members = [(name, b"1" if name.endswith("cls") else encoded(picture(0))) for name in names]
    with pytest.raises(DataError, match=message):
        open_images(write_tar(tmp_path / "t.tar", members))


@pytest.mark.parametrize("extra", [0, 100, 600])
def test_a_truncated_shard_is_named_wherever_it_was_cut(theirs, extra):
    path = theirs / "part-01.tar"
    with tarfile.open(path) as tar:
        start_of_last_sample = tar.getmember("2.cls").offset
    path.write_bytes(path.read_bytes()[: start_of_last_sample + extra])
    with pytest.raises(DataError, match=r"part-01\.tar is truncated"):
        open_images(str(theirs))
