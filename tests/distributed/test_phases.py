"""Ranks that disagree, die or are asked to stop outside the steps."""

import contextlib
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.support import flags, free_port, start_warm, wait_until
from trainer.distributed import watchdog

STUCK = str(Path(__file__).with_name("stuck.py"))
FEATURES = "trainer.features.table.compute_features"
FROZEN = {"network.stored_features": True}


@contextlib.contextmanager
def two_machines(commands, folder, **variables):
    """No launcher watches them, as none sees across machines."""
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    variables |= place | {"STUCK_FILE": str(folder / "stuck"), "CONCEPTSHIFT_DATA_CACHE": str(folder / "cache")}
    ranks = [
        start_warm([sys.executable, *command], folder / "log", RANK=str(rank), **variables)
        for rank, command in enumerate(commands)
    ]
    try:
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()


def test_ranks_with_other_images_refuse(task, tmp_path):
    other = shutil.copytree(task / "target", tmp_path / "target")
    next(other.glob("*/*.png")).unlink()
    commands = [["-m", "trainer.main", *flags(task, tmp_path / "run", own)] for own in ({}, {"data.target": other})]
    with two_machines(commands, tmp_path) as ranks:
        assert [rank.wait(timeout=120) for rank in ranks] == [2, 2]
    assert "Ranks 0 and 1 differ in the target images" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("phase", [FEATURES, pytest.param("trainer.pipeline.write_results", marks=pytest.mark.cluster)])
def test_the_stop_file_is_honoured_outside_the_steps(task, tmp_path, phase):
    commands, stop = [[STUCK, *flags(task, tmp_path / "run", FROZEN)]] * 2, tmp_path / "stop"
    with two_machines(commands, tmp_path, STUCK_IN=phase, CONCEPTSHIFT_STOP_FILE=str(stop)) as ranks:
        wait_until((tmp_path / "stuck1").exists, ranks[1], tmp_path / "log")
        stop.touch()
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()
    assert not stop.exists()


def test_a_rank_that_dies_in_the_feature_pass_ends_the_other(task, tmp_path):
    commands = [[STUCK, *flags(task, tmp_path / "run", FROZEN | {"distributed.timeout": 3})]] * 2
    with two_machines(commands, tmp_path, STUCK_IN=FEATURES) as ranks:
        wait_until(lambda: len(list(tmp_path.glob("stuck?"))) == 2, ranks[1], tmp_path / "log")
        ranks[1].kill()
        assert ranks[0].wait(timeout=120) == 1
    assert "rank 1 has died" in (tmp_path / "log").read_text()


def test_a_captured_step_that_never_ends_takes_all_ranks_down(monkeypatch, caplog):
    exits, store = [], dist.HashStore()
    monkeypatch.setattr(watchdog.os, "_exit", exits.append)
    monkeypatch.setattr(watchdog, "_GRACE_SECONDS", 0)
    dogs = [watchdog.Watchdog(timeout=3) for _ in range(3)]
    dogs[1].stalled_seconds = lambda: 4.0
    threads = [threading.Thread(target=dog._watch, args=(store, rank, 3)) for rank, dog in enumerate(dogs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert exits == [1, 1, 1] and caplog.text.count("rank 1's captured step") == 3
