"""The adversarial game as gradient routing: one backward pass serves both players."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import mean_over_ranks
from trainer.objectives.supervised import at_least_float32


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, factor: Tensor) -> Tensor:
        # Not save_for_backward: the factor is filled in after this call, once the loss is known.
        context.factor = factor
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def scale_gradient(values: Tensor, factor: Tensor) -> Tensor:
    """The identity, whose gradient is multiplied by what the scalar `factor` holds at backward time."""
    return _ScaleGradient.apply(values, factor)


def rising(progress: float) -> float:
    """DANN's schedule, from 0 at the start of a run to nearly 1 at its middle."""
    return 2 / (1 + math.exp(-10 * progress)) - 1


class Alignment(NamedTuple):
    loss: Tensor
    accuracy: Tensor
    gate: Tensor
    """1 if the encoder gets a gradient from this batch, else 0."""


def adversarial_alignment(
    discriminator: nn.Module, features: Tensor, sources: int, weight: float | Tensor, cap: float | None = None
) -> Alignment:
    """The discriminator's loss L_d on `features`, whose first `sources` rows are the source's.

    Minimising it trains the discriminator on L_d and the encoder on -weight * min(L_d, cap), with L_d taken over
    the global batch. The comparison stays on the device.
    """
    factor = torch.zeros((), device=features.device, dtype=torch.promote_types(features.dtype, torch.float32))
    logits = at_least_float32(discriminator(scale_gradient(features, factor)))
    source, target = logits.split([sources, len(logits) - sources])  # slices would take five ops backwards
    loss = (F.softplus(source).mean() + F.softplus(-target).mean()) / 2
    with torch.no_grad():
        gate = torch.ones_like(factor) if cap is None else (mean_over_ranks(loss) < cap).to(factor.dtype)
        factor.sub_(weight * gate)
        accuracy = (source < 0).float().mean().lerp((target >= 0).float().mean(), 0.5)
    return Alignment(loss, accuracy, gate)
