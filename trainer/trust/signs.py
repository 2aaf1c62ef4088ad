"""Two signs of how accurate a model is on the target. Neither reads a target label, or the model's confidence."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.labelling import Hints, Labeller, Source, Tuning
from trainer.adaptation.neighbours import NeighbourGraph

_QUICK = Tuning(rounds=2)


class Signs(NamedTuple):
    neighbours: float
    """How often similar target images get the same answer, beyond chance. Mistakes tend to split clusters."""
    second_opinions: float
    """The share of the answers that labellings made anew from the source give too. It shows a misnamed cluster."""


def read_signs(
    source: Tensor, kinds: Tensor, classes: Tensor, target: Tensor, answers: Tensor, hints: Hints | None = None
) -> Signs:
    """From backbone features of length 1. `classes` are those of the source's `kinds`; `answers` are the model's."""
    rows = hints.beside(target) if hints else target
    count = int(max(1, min(Tuning.neighbours, len(target) / len(classes) / 2)))
    neighbours = NeighbourGraph(rows, count).agreement(answers) if len(answers.unique()) > 1 else 0.0
    present, kinds = kinds.unique(return_inverse=True)
    halves = [_opinions(source[:, half::2], kinds, target[:, half::2]) for half in range(min(2, source.shape[1]))]
    even, uneven = (classes[present][torch.stack(halves)] == answers).float().mean((0, 2)).tolist()
    # A labelling that takes any class shares goes along with more mistakes, so it gets only half a say.
    agreed = max(even, (even + uneven) / 2)
    if hints:
        agreed = max(agreed, float((hints.probabilities.argmax(1) == answers).float().mean()))
    return Signs(max(0.0, neighbours), agreed)


def _opinions(source: Tensor, kinds: Tensor, target: Tensor) -> Tensor:
    """[2, N]: each target row's kind, with even shares and without."""
    source, target = F.normalize(source, dim=1), F.normalize(target, dim=1)
    centre, spread = source.mean(0), source.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    fitted = Source((source - centre) / spread, kinds, int(kinds.max()) + 1, _QUICK, agreement=1.0)
    labeller = Labeller(fitted, (target - centre) / spread, torch.full((len(target),), -1), _QUICK)
    return torch.stack([labeller.label(strategy).probabilities.argmax(1) for strategy in ("all_classes", "clusters")])
