"""What an inner block sees, beside the pooled features. Far from web photos, texture often says more than meaning."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DEPTH = 0.75
_BLOCK = re.compile(r".*?\b(layers?|blocks|stages)\.?\d+")


class InnerFeatures(nn.Module):
    """Watches one block of a network. Its parts are the class token, if any, and the places' mean and spread."""

    block: Tensor

    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        number = math.ceil(_DEPTH * len(blocks))
        self.register_buffer("block", torch.tensor(number))  # as a weight, it also tells stored features apart
        self._outputs: list[Tensor] = []
        blocks[number - 1].register_forward_hook(self._keep)

    def _keep(self, _block: nn.Module, _inputs: Any, output: Any) -> None:
        self._outputs[:] = [output[0] if isinstance(output, tuple) else output]

    def forward(self, pooled: Tensor) -> list[Tensor]:
        """After the network's pass: its pooled features and then the block's parts, each of length 1."""
        tokens = self._outputs.pop().float()
        if tokens.ndim == 4:  # a map, with its channels first or last
            tokens = tokens.flatten(2).mT if tokens.shape[2] == tokens.shape[3] else tokens.flatten(1, 2)
        tokens, places = F.layer_norm(tokens, tokens.shape[2:]), math.isqrt(tokens.shape[1]) ** 2
        variance, mean = torch.var_mean(tokens[:, -places:], 1, correction=0)
        leading = [tokens[:, 0]] if tokens.shape[1] > places else []
        return [F.normalize(part, dim=1) for part in (pooled.float(), *leading, mean, (variance + 1e-6).sqrt())]


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """A transformer's blocks or a convolutional network's stages, lowest first."""
    modules = network.named_modules()
    return [module for name, module in modules if (found := _BLOCK.match(name)) and found[0] == name]
