"""Gradient harmonisation: weights for the alignment and task gradients when the two work against each other."""

import math

import torch
from torch import Tensor, nn


def harmonised_weights(
    alignment: dict[nn.Parameter, Tensor], task: dict[nn.Parameter, Tensor], variant: str, kappa: float = 0.5
) -> tuple[Tensor, Tensor]:
    """The weights of the two, for `gh` or `gh++`. The angle is taken over the parameters that both reach."""
    first, second = (
        torch.cat([gradients[parameter].flatten() for parameter in task if parameter in alignment])
        for gradients in (alignment, task)
    )
    conflict = (first * second).sum().clamp(max=0)
    squares = torch.stack([first.square().sum(), second.square().sum()]).clamp(min=1e-30)
    if variant == "gh":
        return 1 - conflict / squares[0], 1 - conflict / squares[1]
    excess = (conflict / squares.sqrt().prod()).clamp(min=-1).acos() - math.pi / 2
    return 1 + 2 * (kappa * excess / 2).sin(), 1 - 2 * ((1 - kappa) * excess / 2).sin()
