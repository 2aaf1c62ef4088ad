"""Counts what a piece of work asks of the device: torch's ops on any machine, and kernels and copies on a GPU."""

from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from benchmarks.timing import Work


class Call(NamedTuple):
    op: Any
    arguments: str
    """With each tensor's shape and type in its place."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "profiler":
            described = tree_map(lambda x: f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x, (args, kwargs))
            self.calls.append(Call(op, repr(described)))
        return op(*args, **(kwargs or {}))


def recorded_calls(work: Work) -> list[Call]:
    with _Recorder() as recorder:
        work()
    return recorder.calls


def working_calls(work: Work) -> list[Call]:
    """Without those that only allocate, or give another view of the same memory."""
    idle = ("empty", "_unsafe_view", "lift_fresh", "promote_types")
    return [c for c in recorded_calls(work) if not c.op.is_view and not any(word in c.op.name() for word in idle)]


def device_launches(work: Work) -> list[str]:
    """The names of the kernels and copies of a second call."""
    work()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        work()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() or () if event.device_type.name == "CUDA"]
