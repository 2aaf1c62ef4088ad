"""Two signs of how accurate a model is on the target. Neither reads a target label, or the model's confidence."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.labelling import Block, Constants, Hints, Source, side_by_side
from trainer.adaptation.neighbours import NeighbourGraph

_QUICK = Constants(rounds=2)


class Signs(NamedTuple):
    neighbours: float
    """How often similar target images get the same answer, beyond chance. Mistakes tend to split clusters."""
    second_opinions: float
    """The share of the answers that labellings made anew from the source give too. It shows a misnamed cluster."""


def read_signs(
    source: Tensor,
    kinds: Tensor,
    classes: Tensor,
    target: Tensor,
    answers: Tensor,
    hints: Mapping[str, Hints] = {},
    known: Tensor | None = None,
) -> Signs:
    """From backbone features of length 1. `classes` are those of the source's `kinds`; `answers` are the model's.

    Where `known` is not -1, it is the class that the user gave a target image, which no opinion overrules.
    """
    rows = side_by_side([target, *(hint.features for hint in hints.values())])
    count = int(max(1, min(Constants.neighbours, len(target) / len(classes) / 2)))
    neighbours = NeighbourGraph(rows, count).agreement(answers) if len(answers.unique()) > 1 else 0.0
    present, kinds = kinds.unique(return_inverse=True)
    halves = [_opinions(source[:, half::2], kinds, target[:, half::2]) for half in range(min(2, source.shape[1]))]
    opinions = classes[present][torch.stack(halves)]
    opinions = opinions if known is None else torch.where(known >= 0, known, opinions)
    even, uneven = (opinions == answers).float().mean((0, 2)).tolist()
    # A labelling that takes any class shares goes along with more mistakes, so it gets only half a say.
    agreed = max(even, (even + uneven) / 2)
    if names := hints.get("names"):  # unlike a tuned teacher, it has learned nothing from this source
        agreed = max(agreed, float((names.probabilities.argmax(1) == answers).float().mean()))
    return Signs(max(0.0, neighbours), agreed)


def _opinions(source: Tensor, kinds: Tensor, target: Tensor) -> Tensor:
    """[2, N]: each target row's kind, with even shares and without."""
    source, target, count = F.normalize(source, dim=1), F.normalize(target, dim=1), int(kinds.max()) + 1
    centre, spread = source.mean(0), source.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    block = Block(Source((source - centre) / spread, kinds, count, _QUICK), (target - centre) / spread)
    return torch.stack([block.solve(torch.full((count,), 1 / count)), block.solve(None)]).argmax(2)
