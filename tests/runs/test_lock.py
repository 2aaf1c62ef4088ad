"""The run folder's lock on file systems whose locks are absent, or local to each node."""

import errno
import fcntl
import os
import shutil
import socket

import pytest

from tests.support import contents
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.methods.rce import Rce
from trainer.storage import run_lock
from trainer.storage.run_lock import RunLock


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, None], ids=["no locks", "no lock server", "local locks"])
def cluster(request, monkeypatch):
    def flock(*_):
        if request.param:
            raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


def lease_of_another_node(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "first-node")
        with RunLock(folder).held():
            return (folder / ".lease").read_bytes()


def test_a_job_on_another_host_keeps_the_folder_while_it_lives(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 2)
    with RunLock(tmp_path).held():
        monkeypatch.setattr(socket, "gethostname", lambda: "second-node")
        with pytest.raises(InputError, match=f"process {os.getpid()} on "), RunLock(tmp_path).held():
            pass
    with RunLock(tmp_path).held():
        assert "second-node" in (tmp_path / ".lease").read_text()


def test_a_killed_jobs_lease_is_taken_over(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 0.5)
    (tmp_path / ".lease").write_bytes(lease_of_another_node(tmp_path, monkeypatch))
    with (lock := RunLock(tmp_path)).held():
        lock.check_still_held()
        assert "first-node" not in (tmp_path / ".lease").read_text()


def test_a_copy_of_a_running_jobs_folder_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 0.5)
    with (first := RunLock(tmp_path / "run")).held():
        with (second := RunLock(shutil.copytree(tmp_path / "run", tmp_path / "copy"))).held():
            second.check_still_held()
        first.check_still_held()


def test_a_job_that_was_taken_for_dead_writes_no_more(copy, tmp_path, monkeypatch, capsys):
    forward, before = Rce.forward, [contents(copy / part) for part in ("checkpoints", "model")]
    theirs = lease_of_another_node(tmp_path, monkeypatch)

    def overtaken(*arguments):
        (copy / "theirs").write_bytes(theirs)
        (copy / "theirs").replace(copy / ".lease")
        return forward(*arguments)

    monkeypatch.setattr(Rce, "forward", overtaken)
    assert main(["train", f"--config={copy / 'config.yaml'}", "--steps=3"]) == 1
    assert ".lease no longer names this job" in capsys.readouterr().err
    assert [contents(copy / part) for part in ("checkpoints", "model")] == before
    assert (copy / ".lease").read_bytes() == theirs
