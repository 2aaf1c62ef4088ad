"""What can be seen of a model's accuracy on the target without labels. Its own confidence is not among it."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.labelling import Block, Constants, Hints, Source
from trainer.adaptation.neighbours import NeighbourGraph
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import balancing

_QUICK = Constants(rounds=2)
Features = Literal["photos", "far", "trained"]


class Signals(NamedTuple):
    features: Features
    """A frozen backbone that knows such images, one that may not, or one that was trained in the run."""
    neighbours: float
    """How often similar target images get the same answer, beyond chance. Mistakes tend to split clusters."""
    relabelling: float
    """The share of the answers that labellings made anew from the source give too. It shows a misnamed cluster."""
    source_models: float
    """The share that models give which learned from source labels alone: a probe, and the tuned teacher."""
    text_model: float | None = None
    """The share that the class names give. The model learned from those, so this is no second opinion."""

    @property
    def agreement(self) -> float:
        """Far from photos, clusters are often not classes, and so say nothing of the accuracy."""
        found = self.source_models if self.features == "far" else self.relabelling * self.neighbours**0.5
        return min(max(found, 0.01), 0.995)


def kind_of_features(space: Space, is_frozen: bool) -> Features:
    """Without inner features to compare, nothing shows that the backbone knows such images."""
    return "trained" if not is_frozen else "far" if space.is_far or len(space.errors) == 1 else "photos"


def read_signals(
    features: Features,
    source: Sequence[Tensor],
    kinds: Tensor,
    classes: Tensor,
    target: Sequence[Tensor],
    answers: Tensor,
    teachers: Mapping[str, Hints] = {},
    known: Tensor | None = None,
) -> Signals:
    """From the parts of the backbone's features. `classes` are those of the source's `kinds`.

    Where `known` is not -1, it is the class that the user gave a target image, which no opinion overrules.
    """

    def agreement(opinions: Tensor) -> Tensor:
        opinions = opinions if known is None else torch.where(known >= 0, known, opinions)
        return (opinions == answers).float().mean(-1)

    count = int(max(1, min(Constants.neighbours, len(answers) / len(classes) / 2)))
    neighbours = NeighbourGraph(target[0], count).agreement(answers) if len(answers.unique()) > 1 else 0.0
    present, kinds = kinds.unique(return_inverse=True)
    halves = [slice(half, None, 2) for half in range(min(2, source[0].shape[1]))]
    relabelled = torch.stack([_relabelled(source[0][:, half], kinds, target[0][:, half]) for half in halves])
    even, uneven = agreement(classes[present][relabelled]).mean(0).tolist()
    # A labelling that takes any class shares goes along with more mistakes, so it gets only half a say.
    relabelling = max(even, (even + uneven) / 2)
    probe = torch.stack([_probe(ours, kinds, theirs) for ours, theirs in zip(source, target, strict=True)]).sum(0)
    taught = {name: float(agreement(own.probabilities.argmax(1))) for name, own in teachers.items()}
    of_probe = float(agreement(classes[present][probe.argmax(1)]))
    source_models = (of_probe + taught.get("tuned", of_probe)) / 2
    return Signals(features, max(0.0, neighbours), relabelling, source_models, taught.get("names"))


def _relabelled(source: Tensor, kinds: Tensor, target: Tensor) -> Tensor:
    """[2, N]: each target row's kind, with even shares and without."""
    source, target, count = F.normalize(source, dim=1), F.normalize(target, dim=1), int(kinds.max()) + 1
    centre, spread = source.mean(0), source.var(0, correction=0).sum().sqrt().clamp(min=1e-6)
    block = Block(Source((source - centre) / spread, kinds, count, _QUICK), (target - centre) / spread)
    return torch.stack([block.solve(torch.full((count,), 1 / count)), block.solve(None)]).argmax(2)


def _probe(source: Tensor, kinds: Tensor, target: Tensor) -> Tensor:
    """[N, kinds]: class-balanced ridge regression, with each domain standardised on its own."""
    source, target = (
        F.pad((rows - rows.mean(0)) / (rows.std(0) + 1e-6) / rows.shape[1] ** 0.5, (0, 1), value=1)
        for rows in (source, target)
    )
    weighted = source.T * balancing(kinds)
    return target @ torch.linalg.solve(
        weighted @ source + torch.eye(len(weighted)), weighted @ F.one_hot(kinds).to(source)
    )
