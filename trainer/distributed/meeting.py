"""Waits that may rightly be long, and so take `distributed.startup_timeout`.

They go through the ranks' key-value store or gloo, whose time-outs raise an error. NCCL's abort the process.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trainer.collectives import rank, world_size
from trainer.errors import InputError, TrainingError

_waits = itertools.count()


@contextlib.contextmanager
def meeting(device_type: str, seconds: int) -> Iterator[None]:
    """Make the process group inside this. NCCL, which can wait for ever for a missing rank, starts with all present."""
    timeout = timedelta(seconds=seconds)
    try:
        # The store stays open, so that the process group finds the same one.
        store, own_rank, ranks = next(dist.rendezvous("env://", timeout=timeout))
        store.set(f"conceptshift/device/{own_rank}", device_type)
        devices = [name.decode() for name in store.multi_get([f"conceptshift/device/{n}" for n in range(ranks)])]
    except dist.DistError as error:
        raise TrainingError(
            f"The ranks did not all meet within {seconds} s (distributed.startup_timeout). Check the other machines' "
            f"logs, and the first machine's address and port. [{first_line(error)}]"
        ) from error
    if len(set(devices)) > 1:  # some would speak gloo and the others NCCL, and all would hang
        raise InputError(
            f"Rank {devices.index('cpu')} is on a CPU and rank {devices.index('cuda')} on a GPU. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES on the former's machine, or leave it out of the job."
        )
    yield
    hosts: Any = dist.new_group(backend="gloo", timeout=timeout)
    dist.monitored_barrier(hosts)


def wait_for_first_rank(seconds: int) -> None:
    """All ranks call this after work that only the first does, such as writing to a disk that may be slow.

    The first rank waits for nobody here, so its next collective still finds a silent rank within the short time-out.
    """
    if world_size() == 1:
        return
    store, key = dist.group.WORLD.get_group_store(), f"conceptshift/done/{next(_waits)}"  # type: ignore[union-attr]
    if rank() == 0:
        store.set(key, "")
        return
    try:
        store.wait([key], timedelta(seconds=seconds))
    except dist.DistError as error:
        raise TrainingError(
            f"Rank {rank()} lost contact with the first rank, which has died or been writing for {seconds} s "
            f"(distributed.startup_timeout). Its log says why; run again to resume. [{first_line(error)}]"
        ) from error


def tell_all(text: str, seconds: int) -> list[str]:
    """Every rank's text. All ranks call this after work of their own that may be slow, such as compiling."""
    if world_size() == 1:
        return [text]
    store, wait = dist.group.WORLD.get_group_store(), next(_waits)  # type: ignore[union-attr]
    keys = [f"conceptshift/told/{wait}/{other}" for other in range(world_size())]
    store.set(keys[rank()], text)
    try:
        store.wait(keys, timedelta(seconds=seconds))
    except dist.DistError as error:
        raise TrainingError(
            f"Rank {rank()} lost contact with another rank, which has died or been at work for {seconds} s "
            f"(distributed.startup_timeout). Its log says why; run again to resume. [{first_line(error)}]"
        ) from error
    return [told.decode() for told in store.multi_get(keys)]


def check_same_job(facts: Mapping[str, Any], seconds: int) -> None:
    """Ranks with other data or settings would train one model on a mixture, and nothing would show it."""
    first, *others = map(json.loads, tell_all(json.dumps(facts), seconds))
    for number, other in enumerate(others, 1):
        if differing := [name for name in first | other if first.get(name) != other.get(name)]:
            raise InputError(
                f"Ranks 0 and {number} differ in {differing[0]}. Give every machine the same files and command."
            )


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:300]
