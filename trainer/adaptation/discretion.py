"""Statistics that may be handed over with a model: none holds an image's features, or lies exactly in their span."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from trainer.adaptation.statistics import class_means

_ROWS_FOR_A_DIRECTION = 8


def blurred_means(rows: Tensor, labels: Tensor, classes: int, ids: np.ndarray) -> Tensor:
    """Each class's mean, moved at random by as much as it is uncertain anyway: a lone image's as far as a classmate.

    The random numbers follow from `ids`, the images' hashes, which no model holds.
    """
    means, counts = class_means(rows, labels, classes), labels.bincount(minlength=classes)
    spare = len(rows) - int(counts.count_nonzero())
    variance = (rows - means[labels]).square().sum(0) / spare if spare else rows.var(0, correction=0)
    # Copies of one image have no variance, and would be left as they are.
    variance = variance.clamp(min=rows.var(0, correction=0) / 100)
    secret = int.from_bytes(hashlib.sha256(b"means" + np.sort(ids).tobytes()).digest())
    noise = torch.from_numpy(np.random.default_rng(secret).standard_normal(means.shape, np.float32)).to(rows)
    return means + noise * (variance / counts.clamp(min=1)[:, None]).sqrt() * (counts > 0)[:, None]


def main_directions(residuals: Tensor, spare: int) -> tuple[Tensor, Tensor]:
    """A covariance's variances and axes, with `spare` degrees of freedom. The weaker directions are levelled.

    With fewer rows than features, the whole covariance would be zero exactly where none of its rows reaches.
    """
    variances, axes = torch.linalg.eigh(residuals.T @ residuals / max(1, spare))
    variances, levelled = variances.clamp(min=0), max(0, len(variances) - spare // _ROWS_FOR_A_DIRECTION)
    if levelled:
        # Axes of equal variance may be any, so a product over them keeps no trace of which these were.
        variances[:levelled] = variances[:levelled].mean()
    return variances, axes
