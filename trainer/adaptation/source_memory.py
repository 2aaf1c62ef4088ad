"""What is kept of the source's features, so that a model can adapt again when the images are gone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.discretion import blurred_means, main_directions
from trainer.adaptation.statistics import class_means

_RECALLED = 8192


class SourceMemory(NamedTuple):
    """A Gaussian for each kind, of features of length 1, with one covariance for all. On the host."""

    means: Tensor
    counts: Tensor
    covariance: Tensor
    classes: Tensor
    concepts: Tensor
    """Of each kind: its class, and its labelled concepts, -1 where its images differ."""
    groups: Tensor
    """[classes, discovered]: each class's discovered concepts, -1 where they are left to training."""
    meanings: Tensor
    """`class_names.Names.meanings`, or empty."""

    def recall(self, balanced: bool = False) -> tuple[Tensor, Tensor]:
        """Features like the source's, and their kinds: the same ones every time."""
        counts = self.counts.float()
        if balanced:
            counts *= counts.sum() / len(self.classes.unique()) / self.classes.bincount(counts)[self.classes].float()
        share = min(4.0, _RECALLED / float(counts.sum()))
        kinds = torch.arange(len(self.means)).repeat_interleave((counts * share).ceil().long().clamp(min=4))
        variances, axes = torch.linalg.eigh(self.covariance.double())
        root = (axes * variances.clamp(min=0).sqrt()) @ axes.T  # the symmetric one has no arbitrary signs
        noise = torch.randn(len(kinds), len(root), generator=torch.Generator().manual_seed(0))
        return F.normalize(self.means[kinds] + noise @ root.float(), dim=1), kinds


def moments(
    features: Tensor, kinds: Tensor, count: int, widths: Sequence[int], ids: np.ndarray
) -> tuple[Tensor, Tensor, Tensor]:
    """The first three fields of a `SourceMemory`. The features' parts have these `widths`, and spreads of their own."""
    parts = features.var(0, correction=0).split(list(widths))
    spreads = torch.cat([part.mean().sqrt().clamp(min=1e-9).expand(len(part)) for part in parts])
    residuals = (features - class_means(features, kinds, count)[kinds]) / spreads
    variances, axes = main_directions(residuals, len(features) - count)
    covariance = (axes * variances) @ axes.T * spreads * spreads[:, None]
    return blurred_means(features, kinds, count, ids).cpu(), kinds.bincount(minlength=count).cpu(), covariance.cpu()
