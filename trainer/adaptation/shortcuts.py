"""Concepts whose tie to a class holds in the source alone, what stands in for them, and their mark on the features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor

from trainer.adaptation.dictionary import PER_CLASS, find_atoms, standardised, strengths
from trainer.adaptation.labelling import Constants, Source
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import class_means, mean_class_accuracy, ridge_answers

_MIDDLE = 0.6
"""Of the way out from the centre. Patches that lie anywhere have 2/3."""
_CLEAR_TIE, _WHAT_REMAINS, _FEWEST_IMAGES = 0.2, 1 / 3, 5
_CLEAR_GAIN, _CLEAR_CONFLICT = 0.05, 0.1
_ALIKE = 0.5
"""The cosine between two parts, or their partial correlation, from which one stands in for the other."""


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


def ranks(values: Tensor) -> Tensor:
    """Twice each column's quantiles. The `lost_ties` of these spare a concept that is only fainter in the target."""
    return torch.from_numpy(rankdata(values.cpu().numpy(), axis=0)).to(values) * 2 / len(values)


def lie_outside(regions: Tensor, outwards: Tensor, directions: Tensor) -> Tensor:
    """bool [M]: whether a direction is found away from the middle, in the tenth of the images that show it best."""
    values, places = strengths(regions, directions)
    return outwards.gather(1, places).gather(0, values.topk(-(-len(values) // 10), 0).indices).mean(0) >= _MIDDLE


def subject_classes(regions: Tensor, outwards: Tensor, labels: Tensor, classes: int) -> Tensor | None:
    """The target's classes by the parts in the middle of the images alone. Its rows follow those with `labels`.

    A model that follows a shortcut takes it to the target, where its own answers therefore cannot expose it.
    None where the images have no subject in their middle, as textures do not.
    """
    atoms = find_atoms(regions, classes, torch.Generator().manual_seed(0))
    central = atoms[~lie_outside(regions, outwards, atoms)]
    if len(central) < PER_CLASS:
        return None
    source, target = map(standardised, strengths(regions, central)[0].tensor_split([len(labels)]))
    if mean_class_accuracy(ridge_answers(source, labels, classes).argmax(1), labels) < (1 + 1 / classes) / 2:
        return None
    return (target @ _regression(source, F.one_hot(labels, classes).to(source))).argmax(1)


def contradicts(answers: Tensor, subject: Tensor, classes: int) -> bool:
    """Whether the two agree clearly less often than by chance, in Cohen's kappa."""
    chance = float(answers.bincount(minlength=classes).float() @ subject.bincount(minlength=classes).float())
    chance /= len(answers) ** 2
    return _agreement(answers, subject) - chance < -_CLEAR_CONFLICT * (1 - chance)


def directions_of(features: Tensor, concepts: Tensor, controls: Tensor) -> Tensor:
    """[up to R, D], orthonormal: where these concepts [N, R] move the features, beyond the controls."""
    effects = _regression(_beyond((concepts >= 0.5).to(features), controls), _beyond(features, controls))
    _, sizes, directions = torch.linalg.svd(effects, full_matrices=False)
    return directions[sizes > 1e-3 * sizes[0]]


@torch.no_grad()
def misleading_directions(
    features: Tensor, widths: Sequence[int], concepts: Tensor, labels: Tensor, answers: Tensor, subject: Tensor
) -> Tensor:
    """The concepts' `directions_of`, if a probe's answers come clearly nearer to the `subject` without. Else none.

    They must come nearer than with them, and than the model's own `answers` are. The rows with `labels` come first.
    """
    classes = int(max(labels.max(), answers.max())) + 1
    is_target = torch.arange(len(features), device=labels.device) >= len(labels)
    directions = directions_of(features, concepts, class_and_domain(torch.cat([labels, subject]), is_target, classes))

    def agreement(rows: Tensor) -> float:
        source, target = F.normalize(rows, dim=1).tensor_split([len(labels)])
        (space := Space(source, labels, widths)).meet(source, target)
        probe, target = Source(space.of_source(source), labels, classes, Constants()), space.of_target(target)
        # Not the whole labelling, whose self-training turns small changes of the features into large ones.
        return _agreement(probe.logits(target - target.mean(0) + probe.means.mean(0)).argmax(1), subject)

    least = agreement(features - features @ directions.T @ directions) - _CLEAR_GAIN
    return directions if _agreement(answers, subject) <= least and agreement(features) <= least else directions[:0]


def _agreement(one: Tensor, other: Tensor) -> float:
    return float((one == other).float().mean())


def class_and_domain(labels: Tensor, is_target: Tensor, classes: int) -> Tensor:
    """Controls for a regression. A shortcut is what these two do not explain by adding up."""
    return torch.cat([F.one_hot(labels, classes), is_target[:, None]], 1).float()


def stand_ins(values: Tensor, removed: Tensor, controls: Tensor) -> Tensor:
    """bool [M]: whether a column comes and goes with the `removed` concepts [N, R], beyond the `controls`."""
    own, others = _beyond(values, controls), _beyond(removed, controls)
    return (others @ _regression(others, own)).norm(dim=0) > _ALIKE * own.norm(dim=0)


def look_alikes(directions: Tensor, removed: Tensor) -> Tensor:
    return (directions @ removed.T >= _ALIKE).any(1)


def _beyond(values: Tensor, controls: Tensor) -> Tensor:
    centred, controls = values - values.mean(0), controls - controls.mean(0)
    return centred - controls @ _regression(controls, centred)


def _regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Least squares without a constant, and with a slight ridge."""
    square = inputs.T @ inputs + 1e-4 * len(inputs) * torch.eye(inputs.shape[1]).to(inputs)
    return torch.linalg.solve(square, inputs.T @ outputs)
