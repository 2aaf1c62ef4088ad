"""Gets batches onto a GPU in few copies, beside the step that it is still running."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from data_shards.loaders.batch import Batch
from data_shards.loaders.render import to_device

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


def on_own_stream(steps: Iterator[dict[str, Batch]], device: torch.device) -> Generator[dict[str, Batch], None, None]:
    """Makes each step's batches on a second CUDA stream, which the caller's then waits for."""
    own = torch.cuda.Stream(device, priority=-1)
    under_way: deque[torch.cuda.Event] = deque()
    while True:
        # A host that only replays graphs would otherwise run ahead until its batches filled the device.
        if len(under_way) == _STEPS_AHEAD:
            under_way.popleft().synchronize()
        with torch.cuda.stream(own):
            step = next(steps, None)
        if step is None:
            return
        callers = torch.cuda.current_stream(device)
        callers.wait_stream(own)
        for batch in step.values():
            for tensor in (*batch.views.values(), batch.index):  # the small tensors share the index's memory
                tensor.record_stream(callers)
        yield step
        under_way.append(callers.record_event())
