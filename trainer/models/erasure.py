"""What a model remembers of removed concepts, for later labelling. It does not answer by it."""

from typing import Any

import torch
from torch import Tensor, nn

_BUFFERS = ("weight", "bias", "directions")


class Erasure(nn.Module):
    weight: Tensor
    bias: Tensor
    """[removed, D] and [removed]: a probe of the pooled features for each concept."""
    directions: Tensor
    """[up to removed, D], orthonormal: those of the pooled features in which the concepts misled the labelling."""

    def __init__(self, width: int) -> None:
        super().__init__()
        for name, shape in zip(_BUFFERS, [(0, width), (0,), (0, width)], strict=True):
            self.register_buffer(name, torch.zeros(shape))
        self.register_load_state_dict_pre_hook(Erasure._take_sizes)

    def _take_sizes(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        for name in _BUFFERS:
            setattr(self, name, self.bias.new_zeros(state[prefix + name].shape))

    def add(self, *tensors: Tensor) -> None:
        for name, own in zip(_BUFFERS, tensors, strict=True):
            setattr(self, name, torch.cat([getattr(self, name), own.to(self.bias)]))

    def concepts(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T).sigmoid()

    def forward(self, features: Tensor) -> Tensor:
        return features - features @ self.directions.T @ self.directions if len(self.directions) else features
