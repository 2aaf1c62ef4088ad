"""From a run's images and their stored features to a label for every target image, in linear time and memory."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import BLOCK, find_kinds, some_of_each
from trainer.adaptation.labelling import Hints, Labeller, Source, Tuning, class_sums, whitener
from trainer.adaptation.source_memory import SourceMemory, moments
from trainer.plumbing.progress import progress

SMALL_TARGET = 200
"""A smaller one counts for less, since a batch repeats its images and so their wrong labels."""


class TargetLabels(NamedTuple):
    """On the host."""

    kinds: Tensor
    """int64 [N]: each target image's kind."""
    weights: Tensor
    """[N]: how sure that is, from 0 to 1."""
    classes: Tensor
    concepts: Tensor
    """Of each kind."""
    centre: Tensor
    matrix: Tensor
    """Whitens unit-length features by how they vary within a kind, over both domains."""
    probe: tuple[Tensor, Tensor]
    """The weight [D, kinds] and bias of a linear probe on unit-length features."""
    strategy: str
    evidence: dict[str, Any]
    memory: SourceMemory
    """Of the labelled images, as yet without groups and meanings."""


@torch.no_grad()
def label_target(
    images: Mapping[str, ImageSet],
    features: Callable[[ImageSet], Tensor],
    strategy: str = "auto",
    tuning: Tuning = Tuning(),  # noqa: B008 - it is frozen
    hints: Hints | None = None,
    memory: SourceMemory | None = None,
) -> TargetLabels:
    """`images` may hold `labelled` and `target` ones, and holds the `source` unless there is a `memory` of it.

    `hints` have a row for each target image, and a column for each class.
    """
    labelled, target = images.get("labelled"), images.get("target")
    if memory is None:
        source = images["source"]
        kinds, classes, concepts = find_kinds(source.labels, source.concepts)
        sample, ids = some_of_each(kinds, source.content_ids), source.content_ids
        rows, labels = F.normalize(features(source.subset(sample)), dim=1), torch.from_numpy(kinds[sample])
    else:
        classes, concepts, (rows, labels) = memory.classes.numpy(), memory.concepts.numpy(), memory.recall()
        rows, kinds, ids = rows.to(features(images["target"].subset([0])).device), np.array([-1]), np.zeros(1, "u8")
    centre, spread = rows.mean(0), rows.var(0, correction=0).sum().sqrt().clamp(min=1e-6)

    def standardised(some: ImageSet) -> Tensor:
        return (F.normalize(features(some), dim=1) - centre) / spread

    rows, labels = (rows - centre) / spread, labels.to(rows.device)
    if labelled is not None:
        new = np.setdiff1d(labelled.labels, classes)  # classes that the source lacks
        classes, concepts = np.append(classes, new), np.pad(concepts, ((0, len(new)), (0, 0)), constant_values=-1)
        shots = standardised(labelled)
        own = nearest_kinds(shots, labelled.labels, class_sums(rows, labels, len(classes)), classes)
        rows, labels = torch.cat([rows, shots]), torch.cat([labels, own])
        ids, kinds = np.concatenate([labelled.content_ids, ids]), np.concatenate([own.cpu().numpy(), kinds])
    fitted = Source(rows, labels, len(classes), tuning, memory and float(memory.agreement))
    fitted.origin = -centre / spread
    of_kinds = torch.from_numpy(classes), torch.from_numpy(concepts)
    described = *moments(rows * spread + centre, labels, len(classes)), *of_kinds, torch.tensor(fitted.agreement)

    found, weights, evidence = torch.empty(0, dtype=torch.int64), torch.empty(0), {}
    if target is not None:
        known = torch.from_numpy(_look_up(target.content_ids, ids, kinds)).to(rows.device)
        found, weights, blocks = torch.empty(len(target), dtype=torch.int64), torch.empty(len(target)), _blocks(target)
        with progress("labelling the target", len(target)) as advance:
            for block in blocks:
                own_rows = standardised(target.subset(block))
                own_hints = hints and Hints(
                    hints.probabilities[block][:, classes].to(rows), hints.features[block].to(rows)
                )
                result = Labeller(fitted, own_rows, known[block], tuning, own_hints).label(strategy)
                weights[block], found[block] = (part.cpu() for part in result.probabilities.max(1))
                if block is blocks[0]:  # it decides for the others, which are like it
                    strategy, evidence = result.strategy, result.evidence
                    rows, labels = torch.cat([rows, own_rows]), torch.cat([labels, result.probabilities.argmax(1)])
                advance(len(block))
        weights = (weights / weights.median()).clamp_(max=1) * float(np.clip(len(target) / SMALL_TARGET, 0.25, 1))

    residuals = rows - (class_sums(rows, labels, len(classes)) / labels.bincount()[:, None])[labels]
    matrix = whitener(residuals.T @ residuals, tuning.shrinkage)
    matrix /= (rows @ matrix).var(0).mean().sqrt().clamp(min=1e-6) * spread
    middle = centre + rows.mean(0) * spread
    probe = (fitted.weight / spread).cpu(), fitted.logits(-centre[None] / spread)[0].cpu()
    kept = SourceMemory(*described, groups=torch.empty(0), meanings=torch.empty(0))
    return TargetLabels(found, weights, *of_kinds, middle.cpu(), matrix.cpu(), probe, strategy, evidence, kept)


def nearest_kinds(rows: Tensor, labels: np.ndarray, sums: Tensor, classes: np.ndarray) -> Tensor:
    """For each row, the kind of its own class whose mean it points to."""
    of_another_class = torch.from_numpy(labels[:, None] != classes).to(rows.device)
    return (rows @ F.normalize(sums, dim=1).T).masked_fill(of_another_class, -torch.inf).argmax(1)


def _look_up(wanted: np.ndarray, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The value of the first equal id, or -1. A target image that is also a labelled one needs no guess."""
    distinct, first = np.unique(ids, return_index=True)
    places = np.searchsorted(distinct, wanted).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == wanted, values[first[places]], -1)


def _blocks(target: ImageSet) -> list[np.ndarray]:
    """Random parts of the target, by the images' hashes, so that the order of the files changes nothing."""
    return np.array_split(np.argsort(target.content_ids, kind="stable"), -(-len(target) // BLOCK))
