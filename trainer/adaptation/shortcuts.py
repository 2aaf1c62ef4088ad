"""Concepts whose tie to a class holds in the source alone, what stands in for them, and their mark on the features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.concept_probe import fit_concept_probe
from trainer.adaptation.dictionary import PER_CLASS, find_atoms, standardised, strengths
from trainer.adaptation.statistics import class_means, mean_class_accuracy, ridge_answers
from trainer.models.erasure import Erasure

MIDDLE = 0.6
"""Of the way out from the centre. Patches that lie anywhere have 2/3."""
_CLEAR_TIE, _WHAT_REMAINS, _FEWEST_IMAGES = 0.3, 1 / 3, 5
_ALIKE = 0.5
"""The cosine between two parts, or their correlation within classes, from which one stands in for the other."""


class Tie(NamedTuple):
    """How much oftener a class's images have a concept than the other classes' do, from -1 to 1."""

    label: int
    source: float
    target: float


def lost_ties(source: Tensor, labels: Tensor, target: Tensor, answers: Tensor, classes: int) -> list[Tie | None]:
    """For each concept, from 0 to 1 in both domains: its clearest tie in the source, if the target loses most of it."""
    ties = []
    for values, own in ((source, labels), (target, answers)):
        counts, means = own.bincount(minlength=classes)[:, None], class_means(values, own, classes)
        others = (values.sum(0) - counts * means) / (len(own) - counts)
        ties.append(torch.where(torch.minimum(counts, len(own) - counts) >= _FEWEST_IMAGES, means - others, torch.nan))
    before, label = torch.where(ties[1].isnan(), 0, ties[0]).nan_to_num().max(0)
    found = map(Tie, label.tolist(), before.tolist(), ties[1].gather(0, label[None])[0].tolist())
    return [tie if tie.source >= _CLEAR_TIE and tie.target <= _WHAT_REMAINS * tie.source else None for tie in found]


def how_far_out(regions: Tensor, outwards: Tensor, directions: Tensor) -> Tensor:
    """[M]: how far from the centre each direction is found, in the tenth of the images that show it best."""
    values, places = strengths(regions, directions)
    return outwards.gather(1, places).gather(0, values.topk(-(-len(values) // 10), 0).indices).mean(0)


def subject_classes(regions: Tensor, outwards: Tensor, labels: Tensor, classes: int) -> Tensor | None:
    """The target's classes by the parts in the middle of the images alone. Its rows follow those with `labels`.

    A model that follows a shortcut takes it to the target, where its own answers therefore cannot expose it.
    None where the images have no subject in their middle, as textures do not.
    """
    atoms = find_atoms(regions, classes, torch.Generator().manual_seed(0))
    central = atoms[how_far_out(regions, outwards, atoms) < MIDDLE]
    if len(central) < PER_CLASS:
        return None
    source, target = map(standardised, strengths(regions, central)[0].tensor_split([len(labels)]))
    if mean_class_accuracy(ridge_answers(source, labels, classes).argmax(1), labels) < (1 + 1 / classes) / 2:
        return None
    return (target @ _regression(source, F.one_hot(labels, classes).to(source))).argmax(1)


@torch.no_grad()
def erase(erasure: Erasure, features: Tensor, removed: Tensor, labels: Tensor, classes: int) -> None:
    """Adds these concepts [N, R] to `erasure`. With the classes in the regression, what they explain stays."""
    weight, bias = fit_concept_probe(features, removed)
    values = torch.addmm(bias, features, weight.T).sigmoid()
    effects = _regression(*(_within(own, labels, classes) for own in (values, erasure(features))))
    erasure.add(weight, bias, effects, values.mean(0))


def stand_ins(regions: Tensor, directions: Tensor, removed: Tensor, labels: Tensor, classes: int) -> Tensor:
    """bool [M]: whether a direction comes and goes with the `removed` concepts [N, R] within the classes."""
    own, others = (_within(values, labels, classes) for values in (strengths(regions, directions)[0], removed))
    return (others @ _regression(others, own)).norm(dim=0) >= _ALIKE * own.norm(dim=0)


def look_alikes(directions: Tensor, removed: Tensor) -> Tensor:
    return (directions @ removed.T >= _ALIKE).any(1)


def _within(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    return values - class_means(values, labels, classes)[labels]


def _regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Least squares without a constant, and with a slight ridge."""
    square = inputs.T @ inputs + 1e-3 * len(inputs) * torch.eye(inputs.shape[1]).to(inputs)
    return torch.linalg.solve(square, inputs.T @ outputs)
