"""What concept labels teach about pooled features. It knows no class, so its answers report the image alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

_C = 100.0
"""scikit-learn's C, for features with a total variance of 1."""


def fit_concept_probe(rows: Tensor, concepts: Tensor) -> tuple[Tensor, Tensor]:
    """Logistic regression for each column of `concepts`, from 0 to 1 or -1. Returns the weight [K, D] and bias."""
    centre = rows.mean(0)
    spread = (rows - centre).square().sum(1).mean().sqrt().clamp(min=1e-9)
    scaled = F.pad((rows - centre) / spread, (0, 1), value=1)
    weight = rows.new_zeros(concepts.shape[1], scaled.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS([weight], max_iter=60, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        each = F.binary_cross_entropy_with_logits(scaled @ weight.T, concepts.clamp(min=0), reduction="none")
        total = (each * (concepts >= 0)).sum() + weight.square().sum() / (2 * _C)
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    slopes = weight.detach()[:, :-1] / spread
    return slopes, weight.detach()[:, -1] - slopes @ centre


def fit_across_domains(rows: Tensor, concepts: Tensor, is_target: Tensor) -> tuple[Tensor, Tensor]:
    """As `fit_concept_probe`, but blind to the direction from one domain's mean to the other's."""
    if not is_target.any():
        return fit_concept_probe(rows, concepts)
    across = F.normalize(rows[is_target].mean(0) - rows[~is_target].mean(0), dim=0)
    return fit_concept_probe(rows - (rows @ across)[:, None] * across, concepts)  # its weights lie in the rows' span


def concept_accuracies(found: Tensor, concepts: Tensor) -> list[float | None]:
    """Each concept's mean over the images that have it and those that lack it. None without both."""
    is_right = (found >= 0.5) == (concepts >= 0.5)
    sides = torch.stack([concepts >= 0.5, (concepts >= 0) & (concepts < 0.5)])
    means = ((sides & is_right).sum(1) / sides.sum(1)).mean(0)
    return [None if own.isnan() else float(own) for own in means]
