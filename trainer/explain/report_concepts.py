"""The report's card for each concept: what it looks like, which classes lean on it, and whether it shifted."""

import functools
import shlex
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_shards import ImageSet
from trainer.explain import figures
from trainer.explain.crops import crop, described
from trainer.explain.examples import varied_examples
from trainer.explain.findings import ConceptFindings, Shortcut
from trainer.explain.reliance import reliance
from trainer.explain.report_browser import disagreements, usual_values
from trainer.explain.shift import Shift, concept_shifts
from trainer.explain.survey import Survey
from trainer.prediction.model import StoredModel
from trainer.storage.names import Suggestion

_EXAMPLES, _EXAMPLE_SIDE, _BINS = 5, 88, 10
_LEAST_RELIANCE, _CLASSES_NAMED = 0.05, 6
_SAME_IMAGES = 0.95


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
    appearance: str | None
    """What a part looks like, where it has no name."""
    held_out_accuracy: float | None
    repeats: str | None
    """The class whose images are the very ones that have it, or that lack it."""
    disagreements: int
    """How many of the newest domain's images differ in it from what their class has as a rule."""
    shortcut: Shortcut | None

    @property
    def argument(self) -> str:
        """For `edit`, in a shell."""
        return "--remove=" * self.name.startswith("-") + shlex.quote(self.name)

    @property
    def is_shifted(self) -> bool:
        return self.shift is not None and self.shift.verdict == "shifted"

    @property
    def urgency(self) -> tuple[float, ...]:
        size = self.shift.size if self.shift and self.is_shifted else 0
        return self.importance * size, self.importance, size


def strengths_of(survey: Survey, levels: np.ndarray) -> np.ndarray:
    """0 for "off" and 1 for "on"."""
    return (survey.outputs.concepts - levels[0]) / np.maximum(levels[1] - levels[0], 1e-9)


def unusual_in(surveys: dict[str, Survey], levels: np.ndarray) -> np.ndarray:
    """The last domain's `disagreements` with what the classes have in the first."""
    first, last = ([*surveys.values()][place] for place in (0, -1))
    usual = usual_values(strengths_of(first, levels), first.predicted, first.outputs.probabilities.shape[1])
    return disagreements(strengths_of(last, levels), last.predicted, usual)


def concept_cards(
    predictor: StoredModel,
    surveys: dict[str, Survey],
    test: ImageSet | None,
    levels: np.ndarray,
    found: ConceptFindings,
) -> list[ConceptCard]:
    """Those that matter and shifted most come first. `surveys` has the source, the target or both, in that order."""
    model, names = predictor.model, predictor.concept_names
    strengths = {name: strengths_of(own, levels) for name, own in surveys.items()}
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
    suggestions, cards, newest = predictor.suggested_names, [], [*surveys][-1]
    unusual, repeated = unusual_in(surveys, levels).sum(0), _repeated(strengths[newest], surveys[newest].predicted)
    for column, name in enumerate(names):
        share = shares[:, column]
        # Where many concepts support a class, none reaches a fixed share.
        leans = (share > 0) & (share >= np.minimum(_LEAST_RELIANCE, shares.max(1) / 2))
        leaning = [(predictor.class_names[c], float(share[c])) for c in np.argsort(-share, kind="stable") if leans[c]]
        own_name, shown = model.concept_names[column], domains[newest][column]["pictures"]
        is_unnamed, appearance = column >= model.labelled_concepts and name == own_name, None
        if is_unnamed and name not in suggestions and shown and "crop" in shown[0]:
            crops, places = ([picture[key] for picture in shown] for key in ("crop", "place"))
            appearance = described(crops, np.array(places), [label for label, _ in leaning])
        cards.append(
            ConceptCard(
                name=name,
                suggestion=suggestions.get(name),
                is_model_labelled=name in predictor.description.word_concepts,
                is_unnamed=is_unnamed,
                domains={domain: views[column] for domain, views in domains.items()},
                leaning=leaning[:_CLASSES_NAMED],
                more_leaning=len(leaning[_CLASSES_NAMED:]),
                importance=float(share.mean()),
                shift=shifts[column] if shifts else None,
                appearance=appearance,
                held_out_accuracy=found.held_out_accuracy.get(own_name),
                repeats=predictor.class_names[repeated[column]] if repeated[column] >= 0 else None,
                disagreements=int(unusual[column]),
                shortcut=found.shortcuts.get(own_name),
            )
        )
    return sorted(cards, key=lambda card: card.urgency, reverse=True)


def _repeated(strengths: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """For each concept, a class that nearly all the images with it have and no others do, or all without it; or -1."""
    members = (answers == np.arange(answers.max() + 1)[:, None]).astype(float)
    members[members.all(1)] = 0
    overlaps = []
    for side in (strengths >= 0.5, strengths < 0.5):
        both = members @ side
        overlaps.append(both / np.maximum(members.sum(1, keepdims=True) + side.sum(0) - both, 1))
    with_it, without = (np.where(own.max(0) >= _SAME_IMAGES, own.argmax(0), -1) for own in overlaps)
    return np.where(with_it >= 0, with_it, without)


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

    def pictures(column: int) -> list[dict[str, Any]]:
        strength = strengths[:, column]
        if survey.places is None:
            return [picture(row) for row in varied_examples(strength, survey.looks, _EXAMPLES)]
        # A part fades into others as it weakens, so the crops come from the clearest quarter.
        clearest = np.argsort(-strength, kind="stable")[: max(2 * _EXAMPLES, (strength >= 0.5).sum() // 4)]
        found = []
        for row in clearest[varied_examples(strength[clearest], survey.looks[clearest], _EXAMPLES)].tolist():
            place = survey.places[row, column]
            cut = crop(survey.images.image(row), predictor.view, place, _EXAMPLE_SIDE)
            own = {"url": figures.small_picture_url(cut), "label": predictor.class_names[predicted[row]]}
            found.append(figures.caption_of(survey.images, row) | own | {"crop": cut, "place": place})
        return found

    views = []
    for column, strength in enumerate(strengths.T):
        known = np.empty(0)
        if labelled is not None and column < predictor.model.labelled_concepts:
            known = labelled.concepts[labelled.concepts[:, column] >= 0, column]
        histogram = np.histogram(strength.clip(0, 1), _BINS, (0, 1))[0]
        views.append(
            {
                "pictures": pictures(column),
                "bars": (histogram / len(strength)).tolist(),
                "found": (strength >= 0.5).mean(),
                "true": known.mean() if len(known) else None,
            }
        )
    return views
