"""Gets batches onto a GPU in few copies, beside the step that it is still running."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from data_shards.loaders.batch import Batch
from data_shards.loaders.render import to_device
from data_shards.processes import map_in_threads

_STEPS_AHEAD = 2
_ALIGNMENT = 16


def all_to_device(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """In one copy, since each costs the host more than a small array's transfer does."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    starts = np.cumsum([0, *(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)]).tolist()
    packed = np.empty(starts[-1], np.uint8)
    for array, start in zip(arrays, starts, strict=False):
        packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    there = to_device(packed, device)
    return [
        there[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=False)
    ]


def pinned(crops: Tensor) -> Tensor:
    """A copy that a GPU can fetch by itself. NumPy makes it, since torch's threads would take cores from decoding."""
    copy = torch.empty(crops.shape, dtype=crops.dtype, pin_memory=True)
    np.copyto(copy.numpy(), crops.numpy())
    return copy


def made_ahead(steps: Iterator[dict[str, Batch]], device: torch.device) -> Generator[dict[str, Batch], None, None]:
    """Makes each step's batches on a second thread and a second CUDA stream, which the caller's then waits for."""
    own = torch.cuda.Stream(device, priority=-1)

    def make(_: int) -> tuple[dict[str, Batch] | None, torch.cuda.Event]:
        with torch.cuda.device(own.device), torch.cuda.stream(own):
            return next(steps, None), own.record_event()

    under_way: deque[torch.cuda.Event] = deque()
    try:
        with closing(map_in_threads(make, itertools.count(), 1)) as made:
            for step, ready in made:
                if step is None:
                    return
                callers = torch.cuda.current_stream(device)
                callers.wait_event(ready)
                for batch in step.values():
                    for tensor in (*batch.views.values(), batch.index):  # the small tensors share the index's memory
                        tensor.record_stream(callers)
                yield step
                # A host that only replays graphs would otherwise run ahead until its batches filled the device.
                under_way.append(callers.record_event(torch.cuda.Event(blocking=True)))
                if len(under_way) == _STEPS_AHEAD:
                    under_way.popleft().synchronize()
    finally:
        own.record_event().synchronize()  # the loader is about to free what that stream reads
