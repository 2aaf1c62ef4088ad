import json
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import tarfile
from pathlib import Path

import numpy as np
import pytest
import webdataset

from data_shards import DataError, check_spec, open_images, pack, packing
from data_shards.processes import map_in_order


def tars_of(images):
    return sorted(map(str, images.packs[0].folder.glob("*.tar")))


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def test_the_webdataset_library_reads_our_shards(photos):
    samples = list(webdataset.WebDataset(tars_of(photos), shardshuffle=False))
    assert [sample.get("jpg") or sample["png"] for sample in samples] == [photos.read(i) for i in range(42)]
    assert [int(sample["cls"]) for sample in samples] == photos.labels.tolist()
    details = [{"name": photos.name(i), "concepts": photos.concepts[i].tolist()} for i in range(42)]
    assert [json.loads(sample["json"]) for sample in samples] == details
    assert len({sample["__key__"] for sample in samples}) == 42


def test_dalis_reader_reads_our_shards_through_our_indexes(photos):
    dali = pytest.importorskip("nvidia.dali")
    tars = tars_of(photos)
    pipeline = dali.Pipeline(batch_size=42, num_threads=1, device_id=None)
    with pipeline:
        indexes = [tar.removesuffix(".tar") + ".idx" for tar in tars]
        options = {"ext": ["jpg;png", "cls"], "missing_component_behavior": "error"}
        pipeline.set_outputs(*dali.fn.readers.webdataset(paths=tars, index_paths=indexes, **options))
    files, labels = pipeline.run()
    assert [files.at(i).tobytes() for i in range(42)] == [photos.read(i) for i in range(42)]
    assert [int(labels.at(i).tobytes()) for i in range(42)] == photos.labels.tolist()


def test_our_index_equals_the_one_that_dalis_tool_writes(photos, tmp_path):
    wds2idx = pytest.importorskip("wds2idx")
    tar = Path(tars_of(photos)[0])
    creator = wds2idx.IndexCreator(str(tar), str(tmp_path / "theirs.idx"), verbose=False)
    creator.create_index()
    creator.close()
    assert tar.with_suffix(".idx").read_text() == (tmp_path / "theirs.idx").read_text()


def test_dotted_repeated_and_long_names_get_plain_unique_keys(tmp_path, write_images):
    names = ["a/x.v2.jpg", "b/x.v2.jpg", "b/x.v2.png", "a/" + "é" * 100 + ".jpg"]
    images = pack(write_images(tmp_path / "source", names), tmp_path / "out", shard_size=1, workers=1)
    assert sorted(map(images.name, range(4))) == sorted(names)
    members = []
    for path in tars_of(images):
        with tarfile.open(path) as tar:
            members += tar.getmembers()
    assert all(member.name.count(".") == 1 and not member.pax_headers for member in members)
    assert len({member.name for member in members}) == len(members) == 12


def test_classes_are_shuffled_across_shards(photos):
    assert all(len(set(photos.labels[start : start + 10])) > 1 for start in range(0, 40, 10))


def test_moving_images_to_other_classes_changes_no_order(pets):
    before = open_images(str(pets))
    (pets / "dog/3.jpg").rename(pets / "cat/0.jpg")
    (pets / "cat").rename(pets / "zebra")
    after = open_images(str(pets))
    assert after.fingerprint != before.fingerprint
    assert after.without_labels().fingerprint == before.without_labels().fingerprint
    assert list(map(after.read, range(4))) == list(map(before.read, range(4)))


def test_the_number_of_workers_changes_no_byte(pets, tmp_path):
    pack(pets, tmp_path / "one", shard_size=1, workers=1)
    pack(pets, tmp_path / "three", shard_size=1, workers=3)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "three")


def test_every_missing_and_broken_file_is_listed_at_once(pets, tmp_path, picture, encoded, caplog):
    whole = encoded(picture(0, (200, 200)))
    (pets / "cat/empty.jpg").touch()
    (pets / "cat/page.jpg").write_text("<html>404</html>")
    (pets / "dog/cut.jpg").write_bytes(whole[: len(whole) // 2])
    (pets / "dog/gone.jpg").symlink_to("nowhere")
    (pets / "dog/phone.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(64))
    with pytest.raises(DataError) as caught:
        pack(pets, tmp_path / "out")
    expected = ["empty.jpg: empty", "page.jpg: not an image", "cut.jpg: damaged", "gone.jpg: missing", "phone.heic: "]
    for text in (str(caught.value), (tmp_path / "out/rejected.txt").read_text()):
        assert all(phrase in text for phrase in expected)
    assert "dog: 3, cat: 2" in str(caught.value) and "--skip-broken" in str(caught.value)
    with pytest.raises(DataError, match="only partly packed"):
        open_images(str(tmp_path / "out"))

    assert len(pack(pets, tmp_path / "out", skip_broken=True)) == 4
    assert "5 of the 9 images" in caplog.text


def test_a_cached_set_with_skipped_images_is_refused_without_the_option(pets):
    (pets / "cat/empty.jpg").touch()
    assert len(open_images(str(pets), skip_broken=True)) == 4
    with pytest.raises(DataError, match="1 images are missing or broken"):
        open_images(str(pets))


def pack_until_killed(source, out):
    def write_then_die(plan, *folders):
        if plan.number == 2:
            (out / "shard-00002.tar.partial").write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
        return write(plan, *folders)

    write, packing.write_shard = packing.write_shard, write_then_die
    pack(source, out, shard_size=1, workers=1)


def test_a_killed_pack_is_not_taken_for_whole_and_resumes(pets, tmp_path):
    out = tmp_path / "out"
    killed = multiprocessing.get_context("fork").Process(target=pack_until_killed, args=(pets, out))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    with pytest.raises(DataError, match="only partly packed"):
        check_spec(str(out))
    finished = (out / "shard-00001.tar").stat()

    pack(pets, out, shard_size=1, workers=1)
    pack(pets, tmp_path / "unbroken", shard_size=1, workers=1)
    assert files_of(out) == files_of(tmp_path / "unbroken")
    assert (out / "shard-00001.tar").stat().st_mtime_ns == finished.st_mtime_ns


def test_resuming_after_the_source_changed_keeps_nothing_stale(pets, tmp_path):
    (pets / "cat/empty.jpg").touch()
    with pytest.raises(DataError):
        pack(pets, tmp_path / "out", shard_size=1, workers=1)
    (pets / "cat/empty.jpg").unlink()
    (pets / "cat/1.jpg").unlink()
    pack(pets, tmp_path / "out", shard_size=1, workers=1)
    pack(pets, tmp_path / "fresh", shard_size=1, workers=1)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


def test_pack_overwrites_neither_a_users_files_nor_another_set(pets, tmp_path):
    (theirs := tmp_path / "theirs").mkdir()
    (theirs / "shard-00000.tar").write_text("precious")
    with pytest.raises(DataError, match=r"already holds 'shard-00000\.tar'"):
        pack(pets, theirs)
    assert files_of(theirs) == {"shard-00000.tar": b"precious"}

    first = pack(pets, tmp_path / "out")
    assert pack(pets, tmp_path / "out").fingerprint == first.fingerprint
    with pytest.raises(DataError, match="another packed set"):
        pack(pets / "cat", tmp_path / "out")
    assert open_images(str(tmp_path / "out")).fingerprint == first.fingerprint


def test_the_cache_is_reused_until_the_source_changes(pets, picture):
    def folder():
        return open_images(str(pets)).packs[0].folder

    seen = [folder()]
    assert folder() == seen[0]
    before = (pets / "cat/1.jpg").stat()
    picture(99).save(pets / "cat/1.jpg")
    os.utime(pets / "cat/1.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    seen.append(folder())
    picture(98).save(pets / "cat/new.jpg")
    seen.append(folder())
    (pets / "dog/3.jpg").unlink()
    assert len({*seen, folder()}) == 4


def test_ranks_that_start_together_pack_once(pets, tmp_path, caplog):
    def open_and_count(_):
        caplog.clear()
        with caplog.at_level(logging.INFO, "data_shards"):
            return open_images(str(pets)).fingerprint, caplog.text.count("Packing")

    fingerprints, packings = zip(*map_in_order(open_and_count, range(4), 4), strict=True)
    assert len(set(fingerprints)) == 1 and sum(packings) == 1


@pytest.fixture
def copy(photos, tmp_path):
    return shutil.copytree(photos.packs[0].folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("shard-00002.tar", lambda data: data[:2048], r"shard-00002\.tar is truncated"),
        ("samples.safetensors", lambda data: data[:-1] + b"!", r"samples\.safetensors .* checksum"),
        ("manifest.json", lambda data: data[:100], r"manifest\.json is not a readable manifest"),
        ("manifest.json", lambda data: data.replace(b'"version": 3', b'"version": 9'), "format version 9"),
        ("manifest.json", lambda data: data.replace(b'"shard-00001', b'"../shard-00001'), "not a shard of its own"),
        ("manifest.json", lambda data: data.replace(b'"round",', b"", 1), "does not agree"),
    ],
)
def test_a_spoilt_set_is_refused_by_name(copy, file, spoil, message):
    (copy / file).write_bytes(spoil((copy / file).read_bytes()))
    with pytest.raises(DataError, match=message):
        open_images(str(copy))


def test_a_partly_copied_set_is_not_taken_for_other_peoples_shards(copy):
    (copy / "shard-00004.tar").unlink()
    with pytest.raises(DataError, match=r"shard-00004\.tar is missing"):
        open_images(str(copy))
    (copy / "manifest.json").unlink()
    with pytest.raises(DataError, match="has lost its manifest"):
        open_images(str(copy))


def test_a_set_is_immutable_and_survives_pickling(photos):
    subset = photos.subset([5, 3, 3])
    clone = pickle.loads(pickle.dumps(subset))
    assert clone.fingerprint == subset.fingerprint != photos.subset([3, 5, 3]).fingerprint
    assert [clone.read(i) for i in range(3)] == [photos.read(i) for i in (5, 3, 3)]
    with pytest.raises(ValueError, match="read-only"):
        clone.labels[0] = 1


def test_without_labels_leaves_no_trace_of_them(photos):
    bare = photos.without_labels()
    assert (bare.class_names, bare.concept_names, bare.concept_groups) == ((), (), ())
    assert (bare.labels == -1).all() and bare.concepts.shape == (42, 0)


def test_alignment_goes_by_name(photos, contents):
    aligned = photos.aligned_to(["c", "absent", "a", "b"], ["new", "red"])
    assert contents(aligned) == {
        name: (label, {"new": -1, "red": concepts["red"]}) for name, (label, concepts) in contents(photos).items()
    }
    with pytest.raises(DataError, match=r"not among the expected ones: 'c'\. Expected and not found: 'sea'"):
        photos.aligned_to(["a", "b", "sea"], [])


def test_domains_are_joined_by_class_and_concept_name(tmp_path, write_images, contents, caplog):
    write_images(tmp_path, ["one/1.jpg", "one/2.jpg", "two/3.jpg", "two/4.jpg"])
    (tmp_path / "one/t.csv").write_text("path,label,fur,tail\n1.jpg,cat,1,0\n2.jpg,dog,0,1\n")
    (tmp_path / "two/t.csv").write_text("path,label,wings,Fur\n3.jpg,Dog,0,1\n4.jpg,bat,1,0\n")
    specs = ["one/t.csv", "two/t.csv"]
    expected = {
        "1.jpg": ("cat", {"fur": 1, "tail": 0, "wings": -1}),
        "2.jpg": ("dog", {"fur": 0, "tail": 1, "wings": -1}),
        "3.jpg": ("dog", {"fur": 1, "tail": -1, "wings": 0}),
        "4.jpg": ("bat", {"fur": 0, "tail": -1, "wings": 1}),
    }
    opened = open_images(specs, root=tmp_path)
    assert contents(opened) == expected
    assert "lacks classes that other domains have: 'bat'" in caplog.text
    for i in range(4):
        assert opened.read(i) == next(tmp_path.glob(f"*/{opened.name(i)}")).read_bytes()
    packed = pack(specs, tmp_path / "out", root=tmp_path)
    assert {Path(name).name: facts for name, facts in contents(packed).items()} == expected
    assert np.array_equal(np.sort(packed.content_ids), np.sort(opened.content_ids))
