"""A container shows all of its machine's cores, and may use only its quota."""

import builtins
import io
import os

import pytest
import torch

from data_shards.loaders.workers import cores_per_rank, default_workers
from data_shards.processes import usable_cores
from trainer.distributed.threads import share_cores

CPU, GPU = torch.device("cpu"), torch.device("cuda")
CORES, QUOTA = 64, 12
CGROUPS = {
    "v1": {"cpu/cpu.cfs_quota_us": f"{QUOTA * 100_000}\n", "cpu/cpu.cfs_period_us": "100000\n"},
    "v2": {"cpu.max": f"{QUOTA * 100_000} 100000\n"},
}


@pytest.fixture(params=CGROUPS, autouse=True)
def container(request, monkeypatch):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in CGROUPS[request.param].items()}
    exists, real_open = os.path.exists, open

    def opened(file, *arguments, **options):
        return io.StringIO(files[file]) if file in files else real_open(file, *arguments, **options)

    monkeypatch.setattr(builtins, "open", opened)
    monkeypatch.setattr(os.path, "exists", lambda path: path in files if "/cgroup/" in str(path) else exists(path))
    monkeypatch.setattr(os, "cpu_count", lambda: CORES)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CORES)), raising=False)
    for name in ("OMP_NUM_THREADS", "LOKY_MAX_CPU_COUNT"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("ranks", "on_cpu", "beside_gpu"), [(1, 3, 10), (2, 1, 4), (16, 0, 1)])
def test_workers_keep_to_the_quota(monkeypatch, ranks, on_cpu, beside_gpu):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert (usable_cores(), cores_per_rank()) == (QUOTA, max(1, QUOTA // ranks))
    assert (default_workers(CPU), default_workers(GPU)) == (on_cpu, beside_gpu)


@pytest.mark.parametrize(("ranks", "device", "threads"), [(1, CPU, 12), (2, CPU, 6), (16, CPU, 1), (4, GPU, 3)])
def test_threads_keep_to_the_quota(monkeypatch, ranks, device, threads):
    chosen = []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setattr(torch, "get_num_threads", lambda: CORES)  # as torch starts
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    share_cores(None, device)
    assert chosen == [threads]
