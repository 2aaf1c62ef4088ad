"""Real processes, really killed."""

import sys

import psutil
import pytest

from tests.support import (
    REPOSITORY,
    checkpoints_of,
    flags,
    free_port,
    kill_and_resume,
    launcher,
    start_warm,
    wait_until,
)


def test_sigkill_in_a_step_and_in_a_save_changes_no_bit(task, tmp_path):
    assert kill_and_resume(task, tmp_path, lambda: [sys.executable, "-m", "trainer.main"], kills=2, seed=0) >= 1


def test_a_dead_rank_ends_the_job_and_is_named(task, tmp_path):
    run_dir, log = tmp_path / "run", tmp_path / "log"
    arguments = flags(task, run_dir, {"steps": 10**6, "checkpoint_every": 5})
    job = start_warm([*launcher("cpu", 2), str(REPOSITORY / "trainer" / "main.py"), *arguments], log)
    wait_until(lambda: checkpoints_of(run_dir), job, log)
    ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(job.pid).children()}
    ranks[1].kill()
    assert job.wait(timeout=120) != 0
    assert not psutil.wait_procs(list(ranks.values()), timeout=10)[1]
    text = log.read_text()
    assert "engine ddp, world size 2" in text and "SIGKILL" in text


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_a_silent_rank_trips_the_time_out(task, tmp_path, engine):
    run_dir, log, port = tmp_path / "run", tmp_path / "log", str(free_port())
    arguments = flags(
        task, run_dir, {"steps": 10**6, "checkpoint_every": 5, "distributed.timeout": 10, "method": "rce"}
    )
    # No launcher watches these two, as none would see a rank on a machine that has lost power.
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    if engine == "zero2":
        pytest.importorskip("deepspeed")
        meeting |= {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}
    first, second = (
        start_warm([sys.executable, "-m", "trainer.main", *arguments], log, RANK=r, **meeting) for r in "01"
    )
    try:
        wait_until(lambda: checkpoints_of(run_dir), first, log)
        psutil.Process(second.pid).suspend()
        assert first.wait(timeout=120) == 1
    finally:
        first.kill()
        second.kill()
    assert f"engine {engine}" in log.read_text() and "lost contact with another rank" in log.read_text()
