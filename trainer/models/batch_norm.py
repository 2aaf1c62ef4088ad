"""The three meanings of batch norm on several ranks."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.collectives import broadcast_tensors, mean_over_ranks, world_size


class _Replacement(_BatchNorm):
    """Takes over a layer's parameters and buffers under their own names, so stored weights fit either."""

    def __init__(self, layer: _BatchNorm) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(self, name, getattr(layer, name))
        # timm folds dropout and the activation into some of its norm layers.
        self.drop, self.act = getattr(layer, "drop", nn.Identity()), getattr(layer, "act", nn.Identity())

    def forward(self, values: Tensor) -> Tensor:
        return self.act(self.drop(self.normalise(values)))

    def normalise(self, values: Tensor) -> Tensor:
        return nn.functional.batch_norm(
            values, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
        )


class Frozen(_Replacement):
    """Always uses the stored statistics. Scale and shift still train."""


class SynchronisedOnGpu(_Replacement, nn.SyncBatchNorm):
    def normalise(self, values: Tensor) -> Tensor:
        return nn.SyncBatchNorm.forward(self, values)


class Synchronised(_Replacement):
    """For CPU processes, where torch's own refuses to run, and for second derivatives, which it lacks."""

    def normalise(self, values: Tensor) -> Tensor:
        if not self.training:
            return super().normalise(values)
        # Every rank holds equally many rows, so means of means are exact.
        exact, axes = values.float(), [0, *range(2, values.ndim)]
        mean = mean_over_ranks(exact.mean(axes, keepdim=True))
        variance = mean_over_ranks((exact - mean).square().mean(axes, keepdim=True))
        self._track(mean.flatten(), variance.flatten(), values.numel() // values.shape[1] * world_size())
        result = (exact - mean) * (variance + self.eps).rsqrt()
        if self.affine:
            result = result * self.weight.view_as(mean) + self.bias.view_as(mean)
        return result.to(values.dtype)

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked += 1
        momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance * count / (count - 1), momentum)


def apply_policy(module: nn.Module, policy: str, device: torch.device, second_derivatives: bool = False) -> None:
    if policy == "per_rank" or (policy == "synchronised" and world_size() == 1):
        return
    fused = device.type == "cuda" and not second_derivatives
    kind = Frozen if policy == "frozen" else SynchronisedOnGpu if fused else Synchronised
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, kind(child))
        else:
            apply_policy(child, policy, device, second_derivatives)


def local_layers(module: nn.Module) -> list[_BatchNorm]:
    """The layers that take their statistics from this rank's rows alone."""
    return [m for m in module.modules() if isinstance(m, _BatchNorm) and not isinstance(m, _Replacement)]


@contextlib.contextmanager
def keeping_statistics(module: nn.Module) -> Iterator[None]:
    """Passes are normalised by their own batch as usual, and leave no trace in the running statistics."""
    momenta = {layer: layer.momentum for layer in module.modules() if isinstance(layer, _BatchNorm)}
    for layer in momenta:
        layer.momentum = 0.0
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


def share_statistics(module: nn.Module) -> None:
    """Call before using `module` in evaluation mode: the first rank's running statistics are the model's."""
    if world_size() > 1:
        pairs = ((layer.running_mean, layer.running_var) for layer in local_layers(module))
        broadcast_tensors([statistic for pair in pairs for statistic in pair if statistic is not None])
