"""Operations that span the global batch. In a single process each is free.

Engines average gradients over the ranks, so a loss is right when its *mean* over the ranks is the global loss.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def group() -> Any:
    """The process group to hand to `concept_kernels.nt_xent`."""
    return dist.group.WORLD if world_size() > 1 else None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor) -> Tensor:
        parts = rows.new_empty(world_size(), *rows.shape)
        dist.all_gather(list(parts), rows.contiguous())
        return parts.transpose(0, 1).flatten(0, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)[rank() :: world_size()]


class _PassOn(torch.autograd.Function):
    """Each rank sends its rows to the rank `shift` places on, in a ring."""

    @staticmethod
    def forward(context: Any, rows: Tensor, shift: int) -> Tensor:
        context.shift, ranks = shift, range(world_size())
        sent, received = (
            [len(rows) * (other == (rank() + way) % len(ranks)) for other in ranks] for way in (shift, -shift)
        )
        result = rows.new_empty(rows.shape)
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _PassOn.apply(gradient, -context.shift), None


def sum_over_ranks(values: Tensor) -> Tensor:
    """Differentiable."""
    return _Sum.apply(values) if world_size() > 1 else values


def mean_over_ranks(values: Tensor) -> Tensor:
    """Differentiable."""
    return _Sum.apply(values) / world_size() if world_size() > 1 else values


def gather_rows(rows: Tensor) -> Tensor:
    """Every rank's rows, interleaved as the global batch was dealt. Differentiable; all ranks give equally many."""
    return _Gather.apply(rows) if world_size() > 1 else rows


def from_previous_row(rows: Tensor) -> Tensor:
    """Each row's predecessor in the global batch; the first gets the last. Differentiable."""
    # The batch was dealt in turns, so a rank's predecessors all lie on the rank before it.
    previous = _PassOn.apply(rows, 1) if world_size() > 1 else rows
    return previous.roll(1, 0) if rank() == 0 else previous


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """This rank's part of the mean over the global batch's entries where `mask` is true; 0 if there are none."""
    count = sum_over_ranks(mask.sum()).clamp(min=1)
    return torch.where(mask, values, 0).sum() * world_size() / count


def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    """Give every rank the first rank's values, in one message."""
    if world_size() > 1 and tensors:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.broadcast(flat, 0)
        for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(values.view_as(tensor))


def from_first_rank(value: _T) -> _T:
    """The first rank's small Python value. It waits for the device, so keep it out of the step."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, 0)
    return values[0]
