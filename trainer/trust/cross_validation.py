"""How well the labelling names the target's labelled images when it is not told their labels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.adaptation.labelling import Block, Constants, Hints, Shots, Source
from trainer.adaptation.space import Space

_FOLDS = 3


def cross_validated(
    space: Space,
    source: Tensor,
    labels: Tensor,
    target: Tensor,
    logits: Tensor,
    known: Tensor,
    teachers: Sequence[Hints],
) -> float:
    """The accuracy on the target rows whose class is `known` (not -1), by labellings that lack a third of those.

    Such labels are often even across the classes, so each class counts by its share of the model's answers.
    """
    space.meet(source, target)
    source, target, labelled = space.of_source(source), space.of_target(target), torch.nonzero(known >= 0)[:, 0]
    truth, classes = known[labelled], logits.shape[1]
    folds, answers = truth.argsort(stable=True).argsort() % _FOLDS, torch.empty_like(labelled)
    for fold in folds.unique():
        given = labelled[folds != fold]
        shots = Shots(target[given], known[given]) if len(given) else None
        hints = [_ending_with(given, own) for own in teachers]
        found = Block(Source(source, labels, classes, Constants(), shots), target, hints).label().probabilities
        answers[folds == fold] = found[labelled[folds == fold]].argmax(1)
    weights = (logits.argmax(1).bincount(minlength=classes) + 1)[truth] / truth.bincount()[truth]
    return float(weights[answers == truth].sum() / weights.sum())


def _ending_with(rows: Tensor, hints: Hints) -> Hints:
    probabilities, features = (torch.cat([part, part[rows]]) for part in (hints.probabilities, hints.features))
    return hints._replace(probabilities=probabilities, features=features)
