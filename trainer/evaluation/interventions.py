"""Accuracy as predicted concepts are replaced by the truth (paper 1, figure 3)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch
from trainer.models.classifier import Classifier
from trainer.objectives.supervised import concepts_of, labels_of

SHARES = tuple(step / 10 for step in range(11))


@torch.no_grad()
def intervention_curves(
    model: Classifier, batches: Iterable[Batch], groups: Sequence[str], seed: int = 0
) -> dict[str, Any]:
    """One curve per order of correction. Each image has its own order, so a larger share holds the smaller ones.

    `by_group` corrects whole groups, and its shares are of the groups. Unknown concepts are never replaced.
    """
    group_of = np.unique(groups, return_inverse=True)[1]
    labelled, group_count = len(groups), int(group_of.max()) + 1
    orders = ["random", *(["by_group"] if group_count < labelled else []), "least_certain_first"]
    right = np.zeros((len(orders), len(SHARES), 2))
    counted = np.zeros(2)
    for batch in batches:
        code = model.encode(batch.views["eval"])
        own = model.decide(code).concepts
        # Discovered concepts have no truth.
        truth = F.pad(concepts_of(batch), (0, own.shape[1] - labelled), value=-1)
        known = truth >= 0
        draws = np.stack([np.random.default_rng([seed, row]).random(labelled) for row in batch.index.tolist()])
        turns = {
            "random": (_ranks(draws), labelled),
            "by_group": (_ranks(draws[:, :group_count])[:, group_of], group_count),
            "least_certain_first": (_ranks((own[:, :labelled] - 0.5).abs().cpu().numpy()), labelled),
        }
        for number, order in enumerate(orders):
            turn, units = turns[order]
            for place, share in enumerate(SHARES):
                chosen = F.pad(turn < round(share * units), (0, own.shape[1] - labelled)).to(known.device)
                prediction = model.decide(code, truth.clamp(min=0), chosen & known)
                classes = prediction.logits.argmax(1) == labels_of(batch)
                right[number, place] += int(classes.sum()), int(((prediction.concepts >= 0.5) == truth)[known].sum())
        counted += len(truth), int(known.sum())
    curves = {
        order: {"class_accuracy": curve[:, 0].tolist(), "concept_accuracy": curve[:, 1].tolist()}
        for order, curve in zip(orders, right / counted, strict=True)
    }
    return {"shares": list(SHARES), "curves": curves}


def _ranks(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.argsort(1, kind="stable").argsort(1))
