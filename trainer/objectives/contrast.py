"""Losses that pull concept vectors together."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from concept_kernels import nt_xent
from trainer.collectives import group, sum_over_ranks
from trainer.objectives.supervised import at_least_float32


def contrastive_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """NT-Xent between two views [domains, N, d]. Negatives come from the same domain, on every rank."""
    return nt_xent(first, second, temperature, group(), equal_shapes=True)


class Narrowing(nn.Module):
    """A fixed random projection to at most `width` numbers, which nearly keeps cosines.

    Every rank gets every other's rows for NT-Xent, so their width decides how far a job scales.
    """

    matrix: Tensor | None

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.register_buffer("matrix", torch.randn(width, inputs) / width**0.5 if inputs > width else None)

    def forward(self, rows: Tensor) -> Tensor:
        return rows if self.matrix is None else F.linear(rows, self.matrix)


def fidelity_loss(concepts: Tensor, labels: Tensor, classes: int) -> Tensor:
    """1 - cosine, averaged over each domain's same-class pairs in the global batch, then over the domains.

    `concepts` is [domains, N, d] and `labels` [domains, N]. A domain without a pair counts as 0. The cosines of a
    class add up to the squared length of its summed unit vectors, so the ranks exchange only those sums.
    """
    with torch.autocast(concepts.device.type, enabled=False):
        units = F.normalize(at_least_float32(concepts), dim=2)
        members = (labels[:, None, :] == torch.arange(classes, device=labels.device)[:, None]).to(units.dtype)
        lengths = units.square().sum(2, keepdim=True)
        totals = sum_over_ranks(members @ torch.cat([units, lengths, torch.ones_like(lengths)], 2))
        cosines = (totals[..., :-2].square().sum(2) - totals[..., -2]).sum(1)
        counts = totals[..., -1].detach()
        pairs = (counts * (counts - 1)).sum(1)
        return torch.where(pairs > 0, 1 - cosines / pairs.clamp(min=1), 0).mean()
