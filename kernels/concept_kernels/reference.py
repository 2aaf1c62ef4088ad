"""What the ops compute, in dense plain torch that can be differentiated any number of times."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Shorter rows have no direction: they count as zero and get no gradient. Also in csrc/formulas.h.
MIN_NORM = 1e-12


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which sums over `tensor` are kept."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def without_autocast(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False) if device.type != "meta" else nullcontext()


def concept_mix(
    embeddings: Tensor, weight: Tensor, bias: Tensor, override: Tensor | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """See `concept_kernels.concept_mix`."""
    wide = embeddings.to(sum_dtype(embeddings))
    logits = (wide * weight.to(wide.dtype)).sum(-1) + bias.to(wide.dtype)
    share = logits.sigmoid()
    if override is not None and mask is not None:
        share = torch.where(mask, override.to(wide.dtype), share)
    share = share.unsqueeze(-1)
    positive, negative = wide.chunk(2, dim=-1)
    return (share * positive + (1 - share) * negative).to(embeddings.dtype), logits


def inverse_norms(rows: Tensor) -> Tensor:
    squares = rows.square().sum(-1, keepdim=True)
    vanishing = squares < MIN_NORM**2
    return squares.masked_fill(vanishing, 1).rsqrt().masked_fill(vanishing, 0)


def nt_xent(a: Tensor, b: Tensor, temperature: float = 0.5) -> Tensor:
    """See `concept_kernels.nt_xent`. Holds the whole similarity matrix."""
    rows = torch.cat([a, b], dim=-2).to(sum_dtype(a))
    if rows.numel() == 0:
        return rows.sum()
    pairs = a.shape[-2]
    with without_autocast(a.device):
        unit = rows * inverse_norms(rows)
        logits = (unit / temperature) @ unit.mT
        itself = torch.eye(2 * pairs, dtype=torch.bool, device=a.device)
        log_shares = logits.masked_fill(itself, -torch.inf).log_softmax(-1)
        partners = torch.arange(2 * pairs, device=a.device).roll(pairs)
        return -log_shares.gather(-1, partners.expand(rows.shape[:-1]).unsqueeze(-1)).mean()
