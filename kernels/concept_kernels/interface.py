"""What each implementation of the ops (plain, CPU, CUDA) provides."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from concept_kernels import plain_views


@dataclass(frozen=True)
class Kernels:
    """Functions without autograd. Results are contiguous; all but views, `mixed` and its gradient have `sum_dtype`.

    NT-Xent takes a and b as [G, N, d] and numbers the rows of a group a0, b0, a1, b1, ... Pairs `first` to
    `first + count` are the caller's own, and the others serve as negatives only.
    """

    # (embeddings, weight, bias, override, mask) -> mixed, logits
    mix_forward: Callable[..., tuple[Tensor, Tensor]]
    # (grad_mixed, grad_logits, embeddings, weight, logits, override, mask)
    #   -> gradients of embeddings, weight, bias and override (empty without one)
    mix_backward: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]]
    # (a, b, temperature, first, count) -> each own row's log-sum-exp over its negatives, [G, 2 count]
    negative_lse: Callable[..., Tensor]
    # (a, b, temperature, first, count, lse, with_gradient) -> mean loss of all rows, gradient [2, G, count, d]
    # lse is that of all rows, or None when all are the caller's own. An unwanted gradient is empty.
    nt_xent: Callable[..., tuple[Tensor, Tensor]]
    # (crops, table of view steps on the host, dtype) -> pixels [B, S, S, 3]
    render_view: Callable[..., Tensor] = plain_views.render_view
