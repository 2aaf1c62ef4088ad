"""The numbers that change from step to step, kept in tensors that never move, as a CUDA graph needs them."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


def shapes_of(values: Mapping[str, float | np.ndarray | Tensor]) -> Shapes:
    return tuple((name, tuple(getattr(value, "shape", ()))) for name, value in values.items())


class Dials:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[Shapes, tuple[Tensor, dict[str, Tensor]]] = {}

    def set(self, values: Mapping[str, float | np.ndarray]) -> dict[str, Tensor]:
        """The values as float32 on the device, after one copy. The same names and shapes get the same tensors."""
        if not values:
            return {}
        shapes = shapes_of(values)
        if shapes not in self._kept:
            sizes = [math.prod(shape) for _, shape in shapes]
            flat = torch.empty(sum(sizes), dtype=torch.float32, device=self._device)
            parts = zip(shapes, flat.split(sizes), strict=True)
            self._kept[shapes] = flat, {name: part.view(shape) for (name, shape), part in parts}
        flat, tensors = self._kept[shapes]
        host = torch.from_numpy(np.concatenate([np.ravel(value) for value in values.values()], dtype=np.float32))
        flat.copy_(host.pin_memory() if flat.is_cuda else host, non_blocking=True)
        return tensors
