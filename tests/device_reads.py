"""Finds, on a CPU, the calls at which a GPU's host would have to wait for the device."""

import contextlib
import traceback
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import REPOSITORY
from trainer.engine.loop import Loop

_METHODS = {"concept_uda": {"concept_uda.randint": 0.3}, "rce": {"data.shots": 2}, "unified": {"data.shots": 2}}
WATCHED = {
    f"{method}-{precision}": settings
    | {"method": method, "precision": precision, "steps": 4, "log_every": 3, "optim.clip": 1}
    for method, settings in _METHODS.items()
    for precision in ("fp32", "bf16")
}
WATCHED["unified-bf16"]["data.shots"] = 0  # then how far it adapts is a tensor
# The third step logs, which shows that reads are noticed. The last, which evaluates, is not watched.
ONLY_WHEN_LOGGING = "step 3: tally.py"
# Pixels before they are sent, and the vote to stop, are on the host in any case. run_many.py is the test's own.
_ON_THE_HOST = ("data_shards/loaders/memory.py", "distributed/stopping.py", "distributed/run_many.py")
_OURS = tuple(str(REPOSITORY / name) for name in ("trainer", "data_shards", "kernels", "tests"))
_COPIES = (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)
_aten = torch.ops.aten


class _Copies(TorchFunctionMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _COPIES:
            self.note()
        return function(*args, **(kwargs or {}))


class _DependsOnValues(TorchDispatchMode):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in tree_leaves(args[1]))
        else:
            waits = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags))
        if waits:
            self.note()
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def noting_reads(file):
    """Writes a line for each step, data and logging included, and each of our files that read a value in it."""
    reads, steps = set(), Loop.steps

    def watched_steps(loop):
        def note():
            ours = [frame.filename for frame in traceback.extract_stack() if frame.filename.startswith(_OURS)]
            place = next(name for name in reversed(ours) if name != __file__)
            if not place.endswith(_ON_THE_HOST):
                reads.add(f"step {number}: {Path(place).name}")

        turns = steps(loop)
        for number in range(1, loop.config.steps):  # noqa: B007 - `note` reads it
            with _Copies(note), _DependsOnValues(note):
                next(turns)
        yield from turns

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Loop, "steps", watched_steps)
        yield
    file.write_text("\n".join(sorted(reads)))
