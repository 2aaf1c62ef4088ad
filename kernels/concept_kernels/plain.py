"""The ops in plain torch, for any device and for float64. NT-Xent is tiled, so its memory stays linear."""

import torch
from torch import Tensor

from concept_kernels import reference
from concept_kernels.interface import Kernels
from concept_kernels.reference import inverse_norms, sum_dtype
from concept_kernels.tiling import TiledNTXent


def mix_forward(
    embeddings: Tensor, weight: Tensor, bias: Tensor, override: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    mixed, logits = reference.concept_mix(embeddings, weight, bias, override, mask)
    return mixed.contiguous(), logits.contiguous()


def mix_backward(
    grad_mixed: Tensor,
    grad_logits: Tensor,
    embeddings: Tensor,
    weight: Tensor,
    logits: Tensor,
    override: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Differentiable, so it also serves double backward."""
    wide, grad_mixed = embeddings.to(logits.dtype), grad_mixed.to(logits.dtype)
    positive, negative = wide.chunk(2, dim=-1)
    grad_share = (grad_mixed * (positive - negative)).sum(-1)
    share, rest = logits.sigmoid(), (-logits).sigmoid()
    through_sigmoid = grad_share * share * rest
    grad_override = logits.new_empty(0)
    if override is not None and mask is not None:
        share, rest = torch.where(mask, override, share), torch.where(mask, 1 - override, rest)
        through_sigmoid = through_sigmoid.masked_fill(mask, 0)
        grad_override = grad_share.masked_fill(~mask, 0).contiguous()
    grad_score = (grad_logits + through_sigmoid).unsqueeze(-1)
    through_mixture = (torch.stack([share, rest], dim=-1).unsqueeze(-1) * grad_mixed.unsqueeze(-2)).flatten(-2)
    grad_embeddings = torch.addcmul(through_mixture, grad_score, weight).to(embeddings.dtype)
    return grad_embeddings.contiguous(), (grad_score * wide).sum(0).contiguous(), grad_score.sum((0, 2)), grad_override


def normalise(a: Tensor, b: Tensor) -> Tensor:
    """Unit rows in the order a0, b0, a1, b1, ..., as [G, 2N, d]."""
    rows = torch.stack([a, b], dim=2).flatten(1, 2).to(sum_dtype(a))
    return rows * inverse_norms(rows)


def _negative_logits(cosines: Tensor, row: int, column: int, scale: float) -> Tensor:
    """Scales a tile in place and hides each row's own pair, which only a diagonal tile holds."""
    logits = cosines.mul_(scale)
    if row == column:
        logits.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).diagonal(dim1=1, dim2=3).fill_(-torch.inf)
    return logits


def fold_tile(cosines: Tensor, lse: Tensor, row: int, column: int, mirrored: bool, scale: float) -> None:
    """Adds the tile that starts at (row, column) to the running log-sum-exp of its rows, and of its mirror's."""
    logits = _negative_logits(cosines, row, column, scale)
    for start, kept, reduced in [(row, 1, 2), (column, 2, 1)][: 1 + mirrored]:
        running = lse.narrow(1, start, logits.shape[kept])
        running.copy_(torch.logaddexp(running, logits.logsumexp(reduced)))


def row_terms(a: Tensor, b: Tensor, lse: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss and whole log-sum-exp, [G, 2N], and how hard each pair's rows pull on each other, [G, N]."""
    unit = normalise(a, b)
    positives = (scale * (unit[:, 0::2] * unit[:, 1::2]).sum(-1)).repeat_interleave(2, dim=1)
    margins = lse - positives
    losses = -torch.nn.functional.logsigmoid(-margins)
    return losses, positives + losses, margins.sigmoid().unflatten(1, (-1, 2)).sum(-1)


def weigh_tile(cosines: Tensor, totals: Tensor, row: int, column: int, scale: float, dtype: torch.dtype) -> Tensor:
    """Each entry's softmax share of its row plus its share of its column."""
    logits = _negative_logits(cosines, row, column, scale)
    of_row = (logits - totals.narrow(1, row, logits.shape[1]).unsqueeze(2)).exp_()
    of_column = logits.sub_(totals.narrow(1, column, logits.shape[2]).unsqueeze(1)).exp_()
    return of_row.add_(of_column).to(dtype)


def input_gradient(a: Tensor, b: Tensor, pushes: Tensor, pulls: Tensor, first: int, factor: float) -> Tensor:
    """Adds the pull of the positives to the push of the negatives and goes back through the normalisation."""
    count = pushes.shape[1] // 2
    own = slice(first, first + count)
    rows = torch.stack([a[:, own], b[:, own]]).to(pushes.dtype)
    inverse = inverse_norms(rows)
    unit = rows * inverse
    grad_unit = pushes.unflatten(1, (count, 2)).movedim(2, 0) - pulls[:, own, None] * unit.flip(0)
    grad_unit -= unit * (grad_unit * unit).sum(-1, keepdim=True)
    return grad_unit.mul_(factor * inverse).contiguous()


TILED_NT_XENT = TiledNTXent(normalise, fold_tile, row_terms, weigh_tile, input_gradient)
KERNELS = Kernels(mix_forward, mix_backward, TILED_NT_XENT.negative_lse, TILED_NT_XENT.nt_xent)
