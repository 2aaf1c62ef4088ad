"""Finds labels that look wrong. A model has memorised its labels, so each image is judged only by the others'."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.neighbours import NeighbourGraph
from trainer.adaptation.statistics import class_sums, whitener
from trainer.explain.looking import look_at
from trainer.prediction.model import StoredModel

BLOCK = 16384
"""The most images that are compared with each other."""
_NEIGHBOURS, _SHRINKAGE, _SHARPNESS = 10, 0.7, 30.0
_FEWEST_OF_A_CLASS = 4
"""With fewer, the others of its class cannot speak for an image."""
_LEAST_DOUBT = 0.6


@dataclass(frozen=True)
class Doubt:
    row: int
    name: str
    label: str
    likelier: str
    doubt: float
    """How much more the other images speak for `likelier` than for `label`, up to 1."""


def doubtful_labels(predictor: StoredModel, images: ImageSet) -> list[Doubt]:
    """The most doubtful first. Time and memory are linear in the images."""
    names, found = images.class_names, []
    by_content = np.argsort(images.content_ids, kind="stable")
    labelled = by_content[images.labels[by_content] >= 0]
    for rows in np.array_split(labelled, -(-len(labelled) // BLOCK)) if len(labelled) else ():
        features = look_at(predictor, images.subset(rows)).features
        doubts, likelier = doubts_of(features, torch.from_numpy(images.labels[rows]))
        for row, doubt, other in zip(rows.tolist(), doubts.tolist(), likelier.tolist(), strict=True):
            if doubt >= _LEAST_DOUBT:
                found.append(Doubt(row, images.name(row), names[images.labels[row]], names[other], doubt))
    return sorted(found, key=lambda one: -one.doubt)


def doubts_of(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's doubt and likeliest class, by the classes' centres and by its neighbours, equally."""
    classes, labels = labels.unique(return_inverse=True)
    counts, own = labels.bincount(), F.one_hot(labels).to(features.dtype)
    centres = class_sums(features, labels, len(classes)) / counts[:, None]
    residuals = features - centres[labels]
    turn = whitener(residuals.T @ residuals, _SHRINKAGE)
    without_itself = counts / (counts - own).clamp(min=1e-3)
    distances = (torch.cdist(features @ turn, centres @ turn) * without_itself).square_()
    by_centres = (distances * (-_SHARPNESS / distances.amin(1).mean().clamp(min=1e-12))).softmax(1)

    graph = NeighbourGraph(features, max(1, min(_NEIGHBOURS, int(counts.median()) // 2)))
    votes = torch.zeros_like(own).index_put_((graph.starts, labels[graph.ends]), graph.weights, accumulate=True)
    support = (by_centres + F.normalize(votes, p=1, dim=1)) / 2
    most, likeliest = support.max(1)
    doubts = (most - (support * own).sum(1)) * (counts[labels] >= _FEWEST_OF_A_CLASS)
    return doubts, classes[likeliest]
