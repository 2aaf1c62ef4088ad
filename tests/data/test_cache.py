"""What the cache keeps, and who looks at the files."""

import os
import time

import pytest

from data_shards import open_images, turns


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    return lambda kind="packed": [path for path in (tmp_path / "cache" / kind).iterdir() if path.is_dir()]


def test_old_copies_go_once_nobody_reads_them(pets, cache):
    open_images(pets / "cat")
    in_use = open_images(pets)
    for second in range(3):
        os.utime(pets / "cat/1.jpg", (second, second))
        assert open_images(pets).fingerprint == in_use.fingerprint
    assert len(cache()) == 3 and in_use.image(0).size == (24, 20)
    del in_use
    open_images(pets)
    assert len(cache()) == 2


def test_one_rank_looks_at_the_files_for_its_launch_only(pets, cache, monkeypatch):
    looked_at = []
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda path, **more: looked_at.append(str(path)) or stat(path, **more))

    def open_as(rank):
        monkeypatch.setenv("RANK", str(rank))
        looked_at.clear()
        return len(open_images(pets)), any(path.startswith(f"{pets}/cat") for path in looked_at)

    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setattr(turns, "_start_of_process", lambda: 0)
    assert [open_as(rank) for rank in (1, 0, 2)] == [(4, True), (4, False), (4, False)]
    (pets / "cat/1.jpg").unlink()
    relaunched = time.time()
    monkeypatch.setattr(turns, "_start_of_process", lambda: relaunched)
    assert [open_as(rank) for rank in (2, 1)] == [(3, True), (3, False)]
