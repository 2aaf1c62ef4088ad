"""The NT-Xent op: its public function, registration and autograd formula.

The loss is a scalar, so the forward call also makes the gradient and the backward call only scales it. That saves
a native call, and leaves no collective in the backward pass.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from concept_kernels import ranks, reference
from concept_kernels.arguments import check_nt_xent
from concept_kernels.backends import kernels_for
from concept_kernels.registration import needs_reference, register_differentiable
from concept_kernels.tiling import is_small


def nt_xent(
    a: Tensor,
    b: Tensor,
    temperature: float = 0.5,
    group: "dist.ProcessGroup | None" = None,
    *,
    equal_shapes: bool = False,
) -> Tensor:
    """SimCLR's contrastive loss on cosine similarities, in memory linear in the batch.

    Args:
        a, b: two views, [N, d] or [G, N, d], not normalised. Each of the G batches has its own negatives.
        temperature: divides the similarities.
        group: takes negatives from all of these ranks, which may differ in N. Each returns the loss of the whole
            batch, with its gradient scaled so that averaging over ranks, as DDP does, gives that of one process.
        equal_shapes: a promise that all ranks give the same shape and type, which spares their hosts a meeting.

    Returns:
        The mean over all rows, in float32 (float64 for float64 input). It is 0 for an empty batch.
    """
    check_nt_xent(a, b, temperature)
    group_name = None if group is None else ranks.name_if_several(group)
    if needs_reference():
        if group_name is not None:
            raise NotImplementedError("nt_xent with a group supports neither export, torch.func nor forward mode")
        return reference.nt_xent(a, b, temperature)
    with_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return _op(a, b, float(temperature), with_gradient, group_name, bool(equal_shapes))[0]


def _forward(
    a: Tensor, b: Tensor, temperature: float, with_gradient: bool, group_name: str | None, equal_shapes: bool = False
) -> tuple[Tensor, Tensor]:
    if a.dim() == 2:
        a, b = a.unsqueeze(0), b.unsqueeze(0)
    if group_name is not None:
        group = ranks.named(group_name)
        counts = [a.shape[1]] * group.size() if equal_shapes else ranks.pair_counts(a, temperature, group)
        return _forward_on_ranks(a, b, temperature, with_gradient, group, counts)
    if a.numel() == 0:
        return _of_nothing(a, with_gradient)
    return kernels_for(a).nt_xent(a, b, temperature, 0, a.shape[1], None, with_gradient)


def _forward_on_ranks(
    a: Tensor, b: Tensor, temperature: float, with_gradient: bool, group: "dist.ProcessGroup", counts: list[int]
) -> tuple[Tensor, Tensor]:
    if len(a) * sum(counts) == 0:
        return _of_nothing(a, with_gradient)
    first, count = sum(counts[: group.rank()]), a.shape[1]
    all_a, all_b = ranks.gather(torch.cat([a, b]), counts, group).chunk(2)
    kernels = kernels_for(all_a)
    if is_small(*all_a.shape):  # each rank takes the whole batch, which spares them a second message
        loss, gradient = kernels.nt_xent(all_a, all_b, temperature, 0, sum(counts), None, with_gradient)
        return loss, gradient[:, :, first : first + count].mul(group.size()).contiguous() if with_gradient else gradient
    own_lse = kernels.negative_lse(all_a, all_b, temperature, first, count)
    lse = ranks.gather(own_lse, [2 * pairs for pairs in counts], group)
    loss, gradient = kernels.nt_xent(all_a, all_b, temperature, first, count, lse, with_gradient)
    return loss, gradient.mul_(group.size())


def _of_nothing(a: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
    loss, gradient = _forward_shapes(a, a, 1.0, with_gradient, None)
    return loss.zero_(), gradient


def _forward_shapes(
    a: Tensor, b: Tensor, temperature: float, with_gradient: bool, group_name: str | None, equal_shapes: bool = False
) -> tuple[Tensor, Tensor]:
    loss = a.new_empty((), dtype=reference.sum_dtype(a))
    batched_shape = a.shape if a.dim() == 3 else (1, *a.shape)
    return loss, loss.new_empty((2, *batched_shape) if with_gradient else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    a, b, ctx.temperature, _, ctx.group_name, _ = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(a, b, output[1])


def _differentiate(ctx: Any, grad_loss: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad_loss is None:
        return (None,) * 6
    a, b, gradient = ctx.saved_tensors
    # Grad mode is on here only under create_graph=True, where the stored gradient would pass for a constant.
    if torch.is_grad_enabled():
        if ctx.group_name is not None:
            raise NotImplementedError(
                "nt_xent with a group has no double backward: drop create_graph=True or the group"
            )
        both = torch.stack([a, b])
        (gradient,) = torch.autograd.grad(reference.nt_xent(both[0], both[1], ctx.temperature), both, create_graph=True)
    # Scaling before the cast lets a float16 loss scale do its work.
    if a.is_cuda and type(grad_loss) is Tensor and not torch.is_grad_enabled():
        scaled = torch.mul(gradient, grad_loss, out=torch.empty_like(gradient, dtype=a.dtype))  # one launch for both
    else:
        scaled = (gradient * grad_loss).to(a.dtype)
    grad_a, grad_b = scaled.view(2, *a.shape).unbind()
    return grad_a, grad_b, None, None, None, None


_op = register_differentiable(
    "nt_xent",
    "(Tensor a, Tensor b, float temperature, bool with_gradient, str? group_name, bool equal_shapes=False)"
    " -> (Tensor, Tensor)",
    _forward,
    _forward_shapes,
    _save,
    _differentiate,
)
