"""What an inner block sees, beside the pooled features. Far from web photos, texture often says more than meaning."""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DEPTH = 0.75
_BLOCK = re.compile(r".*?\b(layers?|blocks|stages)\.?\d+")


class Watcher(nn.Module):
    """Keeps what one block of a network gave last."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._outputs: list[Tensor] = []
        block.register_forward_hook(self._keep)

    def _keep(self, _block: nn.Module, _inputs: Any, output: Any) -> None:
        self._outputs[:] = [output[0] if isinstance(output, tuple) else output]

    def output(self) -> Tensor:
        return self._outputs.pop().float()


class InnerFeatures(Watcher):
    """Its parts are the block's class token, if any, and its places' mean and spread."""

    block: Tensor

    def __init__(self, blocks: list[nn.Module]) -> None:
        number = math.ceil(_DEPTH * len(blocks))
        super().__init__(blocks[number - 1])
        self.register_buffer("block", torch.tensor(number))  # as a weight, it also tells stored features apart

    def forward(self, pooled: Tensor) -> list[Tensor]:
        """After the network's pass: its pooled features and then the block's parts, each of length 1."""
        tokens = as_tokens(self.output())
        tokens, places = F.layer_norm(tokens, tokens.shape[2:]), math.isqrt(tokens.shape[1]) ** 2
        variance, mean = torch.var_mean(tokens[:, -places:], 1, correction=0)
        leading = [tokens[:, 0]] if tokens.shape[1] > places else []
        return [F.normalize(part, dim=1) for part in (pooled.float(), *leading, mean, (variance + 1e-6).sqrt())]


def as_tokens(output: Tensor) -> Tensor:
    """[B, N, C], from tokens or from a map with its channels first or last."""
    if output.ndim == 3:
        return output
    return output.flatten(2).mT if output.shape[2] == output.shape[3] else output.flatten(1, 2)


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """A transformer's blocks or a convolutional network's stages, lowest first."""
    modules = network.named_modules()
    return [module for name, module in modules if (found := _BLOCK.match(name)) and found[0] == name]
