import errno
import fcntl
import os
import resource
import signal
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import pytest

from data_shards import DataError, open_images, pack, packing, storage
from data_shards.processes import map_in_order
from data_shards.sources.download import download
from data_shards.storage import locked, written_atomically


def write(path, data):
    with written_atomically(path) as file:
        file.write(data)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if "lock" not in path.name}


@contextmanager
def room_for(size):
    """The system refuses to let any file grow beyond this, as a full disk would."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_two_writers_each_give_a_whole_file(tmp_path):
    path = tmp_path / ("é" * 127)
    with written_atomically(path) as first:
        first.write(b"first, ")
        first.flush()
        write(path, b"second")
        assert path.read_bytes() == b"second"
        first.write(b"whole")
    assert files_of(tmp_path) == {path.name: b"first, whole"}


def test_links_are_written_through_even_to_a_file_that_is_not_there_yet(tmp_path):
    (tmp_path / "far").mkdir()
    (tmp_path / "middle").symlink_to("far/file")
    (link := tmp_path / "link").symlink_to("middle")
    for data in (b"one", b"two"):
        write(link, data)
        assert link.is_symlink() and files_of(tmp_path / "far") == {"file": data}


def test_a_pipe_gets_all_or_nothing(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        received = reader.submit(pipe.read_bytes)
        write(pipe, b"x" * 200_000)
        assert received.result() == b"x" * 200_000
        received = reader.submit(pipe.read_bytes)
        with pytest.raises(ZeroDivisionError), written_atomically(pipe) as file:
            file.write(b"x" * 200_000)
            raise ZeroDivisionError
        assert received.result() == b""
    assert pipe.is_fifo()


def test_a_device_is_written_to():
    terminal, device = os.openpty()
    write(Path(os.ttyname(device)), b"shown")
    assert os.read(terminal, 10) == b"shown"
    os.close(terminal), os.close(device)


def test_a_descriptor_that_the_shell_tied_to_a_file_is_added_to(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        log.write(b"before ")
        write(tmp_path / "stdout", b"rows")
        log.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before rows after"


@pytest.mark.parametrize("mask", [0o022, 0o002, 0o077])
def test_the_umask_decides_the_permissions(tmp_path, mask):
    before = os.umask(mask)
    try:
        write(tmp_path / "file", b"")
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o666 & ~mask


@pytest.mark.parametrize("size", [200, 200_000])  # one fails at the last flush, the other at once
def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(tmp_path, size):
    write(tmp_path / "file", b"earlier")
    with pytest.raises(OSError, match="too large"), room_for(100):
        write(tmp_path / "file", bytes(size))
    assert files_of(tmp_path) == {"file": b"earlier"}


def test_a_pack_that_filled_the_disk_says_so_and_goes_on_later(pets, tmp_path):
    with pytest.raises(DataError, match=r"Cannot write .*out: .* Make room"), room_for(5000):
        pack(pets, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert len(pack(pets, tmp_path / "out")) == 4


def test_what_a_killed_writer_left_goes_with_the_next_write(tmp_path):
    def die():
        with written_atomically(tmp_path / "file"):
            os.kill(os.getpid(), signal.SIGKILL)

    (writer := get_context("fork").Process(target=die)).start()
    writer.join()
    assert len(list(tmp_path.iterdir())) == 1
    write(tmp_path / "file", b"whole")
    assert files_of(tmp_path) == {"file": b"whole"}


def without_locks(monkeypatch, number=None):
    """As if every process were on a node of its own: flock always succeeds, or always fails with this error."""

    def flock(*_):
        if number:
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.mark.parametrize("number", [None, errno.ENOLCK, errno.ENOSYS])
def test_nodes_that_share_no_locks_pack_and_download_together(photos, server, tmp_path, monkeypatch, number):
    source, together = photos.packs[0].folder.with_name("images"), get_context("fork").Barrier(3)
    pack(source, tmp_path / "alone", shard_size=5, workers=1)
    (server.folder / "file").write_bytes(content := os.urandom(100_000))
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    without_locks(monkeypatch, number)

    def node(_):
        together.wait(60)
        fetched = download(server.url + "/file", tmp_path / "file").read_bytes()
        return fetched, len(pack(source, tmp_path / "out", shard_size=5, workers=1)), len(open_images(str(source)))

    assert list(map_in_order(node, range(3), 3)) == [(content, 42, 42)] * 3
    assert files_of(tmp_path / "out") == files_of(tmp_path / "alone")


def test_a_packer_that_is_overtaken_still_succeeds(pets, tmp_path, monkeypatch):
    without_locks(monkeypatch)
    write_shard = packing.write_shard

    def overtaken(*arguments):
        monkeypatch.setattr(packing, "write_shard", write_shard)
        pack(pets, tmp_path / "out", shard_size=1, workers=1)
        return write_shard(*arguments)

    monkeypatch.setattr(packing, "write_shard", overtaken)
    pack(pets, tmp_path / "out", shard_size=1, workers=1)
    pack(pets, tmp_path / "alone", shard_size=1, workers=1)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "alone")


def test_the_lock_of_a_silent_holder_is_named_and_taken_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(storage, "LOCK_TIMEOUT_SECONDS", 0.2)
    with (tmp_path / "held.lock").open("w") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        with locked(tmp_path / "held.lock"):
            assert f"{tmp_path / 'held.lock'} has been silent" in caplog.text


def test_the_marker_of_a_job_killed_on_another_host_does_not_block(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LOCK_TIMEOUT_SECONDS", 0.2)
    without_locks(monkeypatch, errno.ENOSYS)
    (tmp_path / ".lock").write_text("4242\nanother-host\n")
    with locked(tmp_path / ".lock"):
        assert "another-host" not in (tmp_path / ".lock").read_text()


def test_a_holder_at_work_shows_that_it_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LOCK_TIMEOUT_SECONDS", 0.1)
    with locked(lock := tmp_path / ".lock"):
        os.utime(lock, (0, 0))
        assert any(time.sleep(0.01) or lock.stat().st_mtime for _ in range(6000))
