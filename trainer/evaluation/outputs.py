"""Runs a classifier over a set of images, on one rank or many."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_shards import Batch, ImageSet, View, eval_batches
from trainer.collectives import gather_rows, rank, world_size
from trainer.models.classifier import Prediction


@dataclass(frozen=True)
class Outputs:
    """One row per image, in the set's order."""

    probabilities: np.ndarray
    concepts: np.ndarray


Samples = dict[str, tuple[ImageSet, Outputs]]


def collect_outputs(
    predict: Callable[[Tensor], Prediction],
    images: ImageSet,
    view: View,
    batch_size: int,
    device: torch.device,
    loader: str = "workers",
    workers: int | None = None,
    across_ranks: bool = False,
) -> Outputs:
    """With `across_ranks`, all ranks call this, share the work in equally many calls, and get every row."""
    place = {"rank": rank(), "world_size": world_size()} if across_ranks else {}
    batches = eval_batches(images, view, batch_size, loader=loader, device=device, workers=workers, **place)
    return outputs_of(predict, batches, across_ranks)


def outputs_of(
    predict: Callable[[Tensor], Prediction], batches: Iterable[Batch], across_ranks: bool = False
) -> Outputs:
    gather = gather_rows if across_ranks else lambda rows: rows
    rows, probabilities, concepts = [], [], []
    for batch in batches:
        prediction = predict(batch.views["eval"])
        parts = torch.where(batch.valid, batch.index, -1), prediction.logits.float().softmax(1), prediction.concepts
        index, probability, concept = (gather(part).cpu().numpy() for part in parts)
        valid = index >= 0
        rows.append(index[valid])
        probabilities.append(probability[valid])
        concepts.append(concept[valid])
    order = np.argsort(np.concatenate(rows))
    return Outputs(np.concatenate(probabilities)[order], np.concatenate(concepts)[order])
