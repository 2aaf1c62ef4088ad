"""Gives `adapt` a part model where that costs little."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation import shortcuts
from trainer.adaptation.concept_probe import concept_accuracies
from trainer.adaptation.dictionary import find_atoms, pool_size, strengths
from trainer.adaptation.parts import Lesson, Parts, first_parts, tune
from trainer.adaptation.statistics import balancing, fit_probe
from trainer.methods._sample import Sample
from trainer.models.backbone import Backbone
from trainer.models.classifier import Classifier
from trainer.models.erasure import Erasure
from trainer.models.parts import PartModel
from trainer.models.spec import ModelSpec

FEWEST_OF_A_CLASS = 10
"""Target images. With fewer, most answers will be of new images, on which parts were 5 to 13 points worse."""
_FEWEST_JUDGED, _MOST_DOUBT = 50, 0.05
_MOST_COST = 0.03
"""Of agreement with held-out labels. Pseudo-labels share the probe's mistakes, so this is about a point of accuracy."""


def why_no_parts(backbone: Backbone, settings: Any, target_images: int, classes: int) -> str | None:
    if settings.parts == "never":
        return "adapt.parts is never"
    if backbone.finder is None:
        return "the backbone's features have no regions"
    if settings.parts == "always" or settings.without:
        return None
    if not backbone.pretrained:
        return "the backbone is not pretrained"
    if not settings.grouped:
        return "adapt.grouped is false"
    if target_images < FEWEST_OF_A_CLASS * classes:
        return f"that takes {FEWEST_OF_A_CLASS} target images a class"
    return None


class Found(NamedTuple):
    spec: ModelSpec
    parts: Parts | None
    """On the host."""
    facts: dict[str, Any]
    concept_accuracies: Sequence[float | None] = ()


class PartSearch:
    """On one rank. `lesson` holds the sample's regions as they are stored."""

    def __init__(self, spec: ModelSpec, settings: Any, sample: Sample, lesson: Lesson, erasure: Erasure) -> None:
        self.spec, self.settings, self.sample, self.erasure = spec, settings, sample, erasure
        self.pooled, self.lesson = sample.pooled, lesson

    @torch.no_grad()
    def run(self, earlier: Classifier | None, seed: int, at_any_cost: bool) -> Found:
        """A trial without a fifth of the images shows what parts cost. Training then goes on with all of them."""
        spec, settings, random = self.spec, self.settings, torch.Generator().manual_seed(seed)
        is_kept = isinstance(earlier, PartModel)
        space = earlier.detectors if isinstance(earlier, PartModel) else self.sample.region_space()
        self.lesson = self.lesson._replace(regions=space.whitened(self.lesson.regions))
        held_out = self.sample.is_held_out
        held_out = held_out if (~held_out).any() else ~held_out
        taught = self.lesson.part(~held_out)
        atoms, is_free, names = self._candidates(taught, earlier, random)
        stand_ins = list(itertools.compress(names, ~is_free))
        is_read, twins = self._labelled_in_use(earlier)
        pool = pool_size(spec.classes) if settings.discovered is None else settings.discovered
        is_asked = at_any_cost or settings.parts == "always" or bool(settings.without) or is_kept
        # Labelled concepts are tried alone first, since they are the ones that the user can correct.
        for size in [0, pool] if spec.concepts and pool and settings.discovered is None else [pool]:
            parts, chosen = first_parts(taught, atoms, is_free, spec.classes, size, random)
            parts.head.wiring[:, : spec.concepts] = is_read
            tune(parts, taught, settings.smoothing, random)
            concepts, answers = parts.answers(self.lesson.regions)
            cost, error = self._cost(answers, held_out)
            fits = size == pool or self._agreement(answers, ~held_out) >= 1 - _MOST_COST / 3
            if is_cheap := fits and cost <= _MOST_COST + min(2 * error, _MOST_DOUBT):
                break
        facts: dict[str, Any] = {"used": is_cheap or is_asked, "cost": cost, "standard_error": error}
        if not facts["used"]:
            return Found(
                spec, None, facts | {"reason": f"they agree with {cost:.0%} fewer held-out labels than a probe"}
            )
        parts.detectors.centre, parts.detectors.whitener = space.centre, space.whitener
        taken = {*spec.concept_names, *(earlier.concept_names if earlier else ())}
        first = 1 + max((int(own[8:]) for own in taken if own[:8] == "concept_" and own[8:].isdecimal()), default=-1)
        fresh = (f"concept_{number}" for number in itertools.count(first))
        own = tuple(names[row] if row < len(names) else next(fresh) for row in chosen.tolist())
        scored = held_out & ~self.sample.is_target
        accuracies = concept_accuracies(concepts[scored, : spec.concepts], self.lesson.concepts[scored])
        parts = Parts(parts.detectors.cpu(), parts.head.cpu(), parts.anchors.cpu())
        facts |= {"stand_ins": twins + stand_ins} if twins or stand_ins else {}
        facts |= {"kept": True} if is_kept else {}
        return Found(dataclasses.replace(spec, parts=own), parts, facts, accuracies)

    def _candidates(
        self, taught: Lesson, earlier: Classifier | None, random: torch.Generator
    ) -> tuple[Tensor, Tensor, list[str]]:
        """The earlier model's parts and then new atoms, whether each is no stand-in, and the names of the former."""
        without, atoms = self.settings.without or (), find_atoms(taught.regions, self.spec.classes, random)
        names, removed = list[str](), atoms[:0]
        if isinstance(earlier, PartModel):
            directions = F.normalize(earlier.detectors.directions, dim=1)
            removed = directions[[name in without for name in earlier.concept_names]]
            names = [name for name in earlier.concept_names[self.spec.concepts :] if name not in without]
            atoms = torch.cat([directions[[name in names for name in earlier.concept_names]], atoms])
        if not len(self.erasure.bias):
            return atoms, torch.ones_like(atoms[:, 0], dtype=torch.bool), names
        is_out = self._stand_ins(strengths(self.lesson.regions, atoms)[0])
        return atoms, ~(is_out | shortcuts.look_alikes(atoms, removed)), names

    def _labelled_in_use(self, earlier: Classifier | None) -> tuple[Tensor, list[str]]:
        """Whether the head may read each labelled concept, and the names of those that go as stand-ins."""
        names, without = self.spec.concept_names, self.settings.without or ()
        is_read = torch.tensor([name not in without for name in names], dtype=torch.bool, device=self.pooled.device)
        if isinstance(earlier, PartModel):
            is_read &= earlier.head.wiring[:, : len(names)].any(0)
        is_twin = is_read & (self._stand_ins(self.lesson.concepts.clamp(min=0)) if without else False)
        return is_read & ~is_twin, list(itertools.compress(names, is_twin))

    def _stand_ins(self, values: Tensor) -> Tensor:
        controls = shortcuts.class_and_domain(self.lesson.labels, self.sample.is_target, self.spec.classes)
        return shortcuts.stand_ins(values, self.erasure.concepts(self.pooled), controls)

    def _judged(self, rows: Tensor) -> Tensor:
        own = rows & self.sample.is_target
        return own if own.sum() >= _FEWEST_JUDGED else rows

    def _agreement(self, answers: Tensor, rows: Tensor) -> float:
        return float((answers == self.lesson.labels)[self._judged(rows)].float().mean())

    def _cost(self, answers: Tensor, held_out: Tensor) -> tuple[float, float]:
        """How many more held-out labels a linear probe agrees with, as a share, and the standard error of that."""
        rows, labels, judged = self.erasure(self.pooled), self.lesson.labels, self._judged(held_out)
        if judged.sum() < 2:
            return 0.0, 0.0
        rows = (rows - rows.mean(0)) / rows.var(0).sum().sqrt().clamp(min=1e-9)
        taught = labels[~held_out]
        weight, bias = fit_probe(rows[~held_out], taught, self.spec.classes, 20.0, balancing(taught))
        is_right = torch.stack([torch.addmm(bias, rows, weight).argmax(1), answers]) == labels
        gaps = is_right[0, judged].float() - is_right[1, judged].float()
        return float(gaps.mean()), float(gaps.std()) / len(gaps) ** 0.5
