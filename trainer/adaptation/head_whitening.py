"""The whitening under `adapt`'s head: by how features of length 1 vary within a kind, over both domains."""

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.discretion import blurred_means, main_directions
from trainer.adaptation.kinds import blocks_of
from trainer.adaptation.labelled import Features, Labelled
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import class_means

_SHRINKAGE = 0.7


@torch.no_grad()
def head_whitening(
    labelled: Labelled, space: Space, target: ImageSet | None, kinds: Tensor, features: Features
) -> tuple[Tensor, Tensor]:
    """The centre and the matrix, on the host. `kinds` are the target's pseudo-labels, of which it reads one block."""
    rows, labels = torch.cat([labelled.source, labelled.shot_rows]), torch.cat(labelled.all_kinds)
    if target:
        block = blocks_of(target)[0]
        rows = torch.cat([rows, F.normalize(features(target.subset(block)), dim=1)])
        labels = torch.cat([labels, kinds[block].to(labels)])
    count, scaled = len(labelled.kinds.classes), rows * space.scales
    variances, axes = main_directions(scaled - class_means(scaled, labels, count)[labels], len(rows) - count)
    shrunk = (1 - _SHRINKAGE) * variances * space.width / variances.sum().clamp(min=1e-12) + _SHRINKAGE
    matrix = space.scales[:, None] * (axes * shrunk.rsqrt()) @ axes.T
    matrix /= ((rows @ matrix).var(0).sum() / space.width).sqrt().clamp(min=1e-6)
    centre = blurred_means(rows, torch.zeros_like(labels), 1, labelled.ids)[0]
    return centre.cpu(), matrix.cpu()
