"""The run folder's lock on file systems whose locks are absent, or local to each node."""

import errno
import fcntl
import os
import socket

import pytest

from tests.support import contents
from trainer.cli import main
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


def test_a_job_on_another_host_keeps_the_folder_while_it_lives(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 2)
    with RunLock(tmp_path).held():
        monkeypatch.setattr(socket, "gethostname", lambda: "second-node")
        with pytest.raises(InputError, match=rf"process {os.getpid()} on .*\.lock"), RunLock(tmp_path).held():
            pass
    with RunLock(tmp_path).held():
        assert "second-node" in (tmp_path / ".lock").read_text()


@pytest.mark.parametrize("marker", ["first-node 77 0a1b2c3d", "77\nfirst-node\n"])
def test_a_killed_jobs_marker_is_taken_over(cluster, tmp_path, monkeypatch, marker):
    monkeypatch.setattr(run_lock, "SILENT_SECONDS", 0.05)
    (tmp_path / ".lock").write_text(marker)
    with RunLock(tmp_path).held():
        assert (tmp_path / ".lock").read_text().split()[:2] == [socket.gethostname(), str(os.getpid())]


def test_a_job_that_was_taken_for_dead_writes_no_more(copy, monkeypatch, capsys):
    forward, before = Rce.forward, [contents(copy / part) for part in ("checkpoints", "model")]

    def overtaken(*arguments):
        (copy / ".lock").write_text("second-node 77 0a1b2c3d")
        return forward(*arguments)

    monkeypatch.setattr(Rce, "forward", overtaken)
    assert main(["train", f"--config={copy / 'config.yaml'}", "--steps=3"]) == 1
    assert ".lock no longer names this job" in capsys.readouterr().err
    assert [contents(copy / part) for part in ("checkpoints", "model")] == before
    assert "second-node" in (copy / ".lock").read_text()
