"""Which device a job gets, how its ranks meet, and how long they wait for each other."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import (
    ACCELERATE,
    REPOSITORY,
    checkpoints_of,
    flags,
    free_port,
    launcher,
    metrics_of,
    start,
    start_warm,
)
from trainer.distributed import devices
from trainer.distributed.meeting import meeting
from trainer.errors import InputError, TrainingError

SLOW_DISK, MAIN = str(Path(__file__).with_name("slow_disk.py")), str(REPOSITORY / "trainer" / "main.py")
LAUNCHED = {"ACCELERATE_DYNAMO_BACKEND": "NO"}
RANKS = LAUNCHED | {"LOCAL_RANK": "0"}
ZERO = RANKS | {"ACCELERATE_USE_DEEPSPEED": "true"}
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA cannot be used")


def test_slow_writes_time_no_rank_out(task, tmp_path):
    log, place = tmp_path / "log", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    command = [sys.executable, SLOW_DISK, *flags(task, tmp_path / "run", {"steps": 3, "method": "source_target"})]
    ranks = [start_warm(command, log, RANK=rank, LOCAL_RANK=rank, **place) for rank in "01"]
    assert [rank.wait(timeout=300) for rank in ranks] == [0, 0], log.read_text()
    assert metrics_of(tmp_path / "run")["world_size"] == 2
    assert "FutureWarning" not in log.read_text()


@pytest.mark.cluster
def test_a_slow_last_checkpoint_is_written_and_acknowledged(task, tmp_path):
    log, stop = tmp_path / "log", tmp_path / "stop"
    command = [*launcher("zero3", 2), SLOW_DISK, *flags(task, tmp_path / "run", {"steps": 1000, "method": "unified"})]
    assert start(command, log, CONCEPTSHIFT_STOP_FILE=str(stop)).wait(timeout=300) == 0, log.read_text()
    assert not stop.exists()
    assert f"Stopped at step {int(checkpoints_of(tmp_path / 'run')[-1].name[5:])} " in log.read_text()


@without_a_gpu
@pytest.mark.parametrize(
    ("variables", "file", "has_gpu", "refusal"),
    [
        ({}, None, False, None),
        (LAUNCHED, None, True, None),  # a laptop whose driver is too old
        (LAUNCHED, "one_gpu", False, r"asks for GPUs \(all\)"),
        (RANKS, "multi_gpu", False, "The launcher asks for GPUs"),
        (RANKS, "cpu", True, None),  # a torch without CUDA leaves CUDA_VISIBLE_DEVICES unset
        (RANKS | {"CUDA_VISIBLE_DEVICES": "-1"}, "multi_node", True, None),
        (RANKS | {"ACCELERATE_USE_CPU": "true"}, "multi_node", True, None),
        ({"LOCAL_RANK": "0"}, None, False, None),  # torchrun
        (ZERO, "zero2", False, None),
        (ZERO, "zero2", True, "This machine has a GPU"),
        (ZERO | {"SLURM_GPUS_ON_NODE": "8"}, "zero2", False, "Slurm gave"),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, None, False, r"asks for GPUs \(2,3\)"),
    ],
)
def test_only_a_job_that_is_not_meant_for_gpus_takes_the_cpu(monkeypatch, variables, file, has_gpu, refusal):
    for name in ("ACCELERATE_USE_CPU", "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", *ZERO):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    words = ["--config_file", f"{REPOSITORY}/launch/{file}.yaml"] if file else []
    with subprocess.Popen(
        ["sh", "-c", "read line", "launch", *words, "--config", "x"], stdin=subprocess.PIPE
    ) as parent:
        monkeypatch.setattr(devices.os, "getppid", lambda: parent.pid)
        monkeypatch.setattr(devices, "_machine_has_gpu", lambda: has_gpu)
        if refusal:
            with pytest.raises(InputError, match=f"{refusal}.*CUDA cannot be used.*launch/cpu.yaml"):
                devices.choose_device()
        else:
            assert devices.choose_device().type == "cpu"


@without_a_gpu
@pytest.mark.cluster
@pytest.mark.parametrize(("file", "trains"), [("one_gpu", False), ("multi_gpu", False), ("cpu", True), (None, True)])
def test_the_real_launcher_trains_on_cpus_only_where_they_are_meant(task, tmp_path, file, trains):
    log, launch = tmp_path / "log", launcher(file, 1 if file == "one_gpu" else 2) if file else ACCELERATE
    job = start(["env", "-u", "CUDA_VISIBLE_DEVICES", *launch, MAIN, *flags(task, tmp_path / "run")], log)
    assert (job.wait(timeout=300) == 0) == trains, log.read_text()
    assert ("CUDA cannot be used" in log.read_text()) != trains


def meet(monkeypatch, device_types, ranks, seconds):
    """What each rank raises. They are threads, so each is told its rank in the address."""
    port, rendezvous = free_port(), dist.rendezvous
    addresses = iter([f"tcp://127.0.0.1:{port}?rank={rank}&world_size={ranks}" for rank in range(ranks)])
    monkeypatch.setattr(dist, "rendezvous", lambda _, **named: rendezvous(next(addresses), **named))

    def arrive(device_type):
        with meeting(device_type, seconds):
            pytest.fail("went on to make the process group")

    with ThreadPoolExecutor(ranks) as pool:
        return [future.exception() for future in [pool.submit(arrive, kind) for kind in device_types]]


def test_ranks_on_different_kinds_of_device_all_refuse(monkeypatch):
    for error in meet(monkeypatch, ["cuda", "cpu"], ranks=2, seconds=60):
        assert isinstance(error, InputError) and "is on a CPU and rank" in str(error)


def test_a_rank_that_never_arrives_trips_the_start_up_time_out(monkeypatch):
    (error,) = meet(monkeypatch, ["cuda"], ranks=2, seconds=1)
    assert isinstance(error, TrainingError) and "distributed.startup_timeout" in str(error)
