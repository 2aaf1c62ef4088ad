"""The report's card for each concept: what it looks like, which classes lean on it, and whether it shifted."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_shards import ImageSet
from trainer.explain import figures
from trainer.explain.examples import varied_examples
from trainer.explain.reliance import reliance
from trainer.explain.shift import Shift, concept_shifts
from trainer.explain.survey import Survey
from trainer.prediction.model import StoredModel
from trainer.storage.names import Suggestion

_EXAMPLES, _EXAMPLE_SIDE, _BINS = 5, 88, 10
_LEAST_RELIANCE, _CLASSES_NAMED = 0.05, 6


@dataclass(frozen=True)
class ConceptCard:
    name: str
    suggestion: Suggestion | None
    is_model_labelled: bool
    is_unnamed: bool
    domains: dict[str, dict[str, Any]]
    leaning: list[tuple[str, float]]
    """The classes that lean on it most, each with the share of its support that the concept gives."""
    more_leaning: int
    importance: float
    """That share's mean over the classes."""
    shift: Shift | None

    @property
    def is_shifted(self) -> bool:
        return self.shift is not None and self.shift.verdict == "shifted"

    @property
    def urgency(self) -> tuple[float, ...]:
        size = self.shift.size if self.shift and self.is_shifted else 0
        return self.importance * size, self.importance, size


def concept_cards(
    predictor: StoredModel, surveys: dict[str, Survey], test: ImageSet | None, levels: np.ndarray
) -> list[ConceptCard]:
    """Those that matter and shifted most come first. `surveys` has the source, the target or both, in that order."""
    model, names = predictor.model, predictor.concept_names
    off, on = levels
    strengths = {name: (own.outputs.concepts - off) / np.maximum(on - off, 1e-9) for name, own in surveys.items()}
    shifts = None
    if len(surveys) == 2:
        source, target = ((strengths[name], own.predicted) for name, own in surveys.items())
        shifts = concept_shifts(*source, *target)
    # In the source, since a concept that the target has lost would seem not to matter there.
    shares = np.zeros((len(predictor.class_names), len(names)))
    if model.class_reads_concepts:
        shares = reliance(model, next(iter(surveys.values())).codes, levels)
    domains = {
        name: _in_domain(predictor, own, strengths[name], own.images if name == "source" else test)
        for name, own in surveys.items()
    }
    suggestions, cards = predictor.suggested_names, []
    for column, name in enumerate(names):
        share = shares[:, column]
        # Where many concepts support a class, none reaches a fixed share.
        leans = (share > 0) & (share >= np.minimum(_LEAST_RELIANCE, shares.max(1) / 2))
        leaning = [(predictor.class_names[c], float(share[c])) for c in np.argsort(-share, kind="stable") if leans[c]]
        cards.append(
            ConceptCard(
                name=name,
                suggestion=suggestions.get(name),
                is_model_labelled=name in predictor.description.word_concepts,
                is_unnamed=column >= model.labelled_concepts and name == model.concept_names[column],
                domains={domain: views[column] for domain, views in domains.items()},
                leaning=leaning[:_CLASSES_NAMED],
                more_leaning=len(leaning[_CLASSES_NAMED:]),
                importance=float(share.mean()),
                shift=shifts[column] if shifts else None,
            )
        )
    return sorted(cards, key=lambda card: card.urgency, reverse=True)


def _in_domain(
    predictor: StoredModel, survey: Survey, strengths: np.ndarray, labelled: ImageSet | None
) -> list[dict[str, Any]]:
    """Per concept: its examples, its histogram, and how often it is found and true."""
    predicted = survey.predicted

    @functools.cache
    def picture(row: int) -> dict[str, Any]:
        return figures.thumbnail_of(survey.images, row, _EXAMPLE_SIDE) | {
            "label": predictor.class_names[predicted[row]]
        }

    views = []
    for column, strength in enumerate(strengths.T):
        known = np.empty(0)
        if labelled is not None and column < predictor.model.labelled_concepts:
            known = labelled.concepts[labelled.concepts[:, column] >= 0, column]
        histogram = np.histogram(strength.clip(0, 1), _BINS, (0, 1))[0]
        views.append(
            {
                "pictures": [picture(row) for row in varied_examples(strength, survey.looks, _EXAMPLES)],
                "bars": (histogram / len(strength)).tolist(),
                "found": (strength >= 0.5).mean(),
                "true": known.mean() if len(known) else None,
            }
        )
    return views
