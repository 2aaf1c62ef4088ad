"""What a model is given, and what it gives back."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from data_shards import DataError
from data_shards.sources.in_memory import Embedded
from trainer.errors import import_extra
from trainer.prediction.notebook import explanations_html

Picture = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | Embedded
Pictures = Any
"""One `Picture` or many: a folder, an archive, a list, a batch, or a torch or Hugging Face data set."""
Images = Any
"""A whole set, with its labels: an `ImageSet`, anything that `pack` reads, or a data set."""
_COLUMNS = ("path", "label", "confidence")


@dataclass(frozen=True)
class Answer:
    """What the model says of one image."""

    label: str
    confidence: float
    probabilities: dict[str, float]
    concepts: dict[str, float]
    """Each concept's probability, or its activation if the model's concepts are not probabilities."""
    categories: dict[str, str]
    """The likeliest value of each categorical column. The probabilities of its concepts add up to 1."""


@dataclass(frozen=True)
class Subject:
    """What it takes to draw an explanation."""

    name: str
    thumbnail: bytes
    """The model's view of the image, as a JPEG."""
    has_probabilities: bool


@dataclass(frozen=True)
class Explanation:
    """Why one image gets its logit for one class. In a notebook it draws itself."""

    label: str
    confidence: float
    logit: float
    concepts: dict[str, float]
    contributions: dict[str, float]
    """What each concept gives to the logit, largest first."""
    bias: float | None
    """With a linear head, the contributions and this add up to the logit. Otherwise it is None, and a contribution is
    how far the logit falls when that concept alone is set to 0."""
    effects: dict[str, float]
    """How far the class's log-odds fall when that concept alone is switched, from present to absent or back; largest
    first. For concepts that are activations, and have no such two values, these are the contributions."""
    most_relevant: str
    """The concept that gives most, among those that the model finds in the image."""
    categories: dict[str, str]
    subject: Subject = field(repr=False, compare=False)

    def strongest(self, count: int) -> list[tuple[str, str, float, str]]:
        """The concepts that matter most, from most for to most against: name, value, effect, and that in words."""
        kept = set(sorted(self.effects, key=lambda name: -abs(self.effects[name]))[:count])
        rows = [(name, self.concepts[name], amount) for name, amount in self.effects.items() if name in kept]
        if not self.subject.has_probabilities:
            return [(name, in_words(value, False), amount, f"{amount:+.2f}") for name, value, amount in rows]
        return [
            (name if value >= 0.5 else negated(name), f"{max(value, 1 - value):.0%} sure", amount, as_odds(amount))
            for name, value, amount in rows
        ]

    def _repr_html_(self) -> str:
        return explanations_html([self])


class Explanations(list[Explanation]):
    """A list, whose first few draw themselves in a notebook."""

    def frame(self) -> Any:
        """A pandas data frame with a row for each image: `path`, `label`, `confidence` and the contributions."""
        names = list(self[0].concepts) if self else []
        rows = [[one.subject.name, one.label, one.confidence, *map(one.contributions.get, names)] for one in self]
        return _frame(rows, names)

    def _repr_html_(self) -> str:
        return explanations_html(self)


@dataclass(frozen=True)
class Answered:
    """One batch of loose images."""

    pictures: list[Picture]
    """Those that could be read."""
    answers: list[Answer]
    unfamiliar: list[float]
    """Empty unless it was asked for."""
    unreadable: list[DataError]
    logits: Tensor
    """float32 [pictures, classes], on the host."""
    features: Tensor
    """The backbone's, of length 1, on the host."""


def in_words(value: float, is_probability: bool) -> str:
    return f"{'present' if value >= 0.5 else 'absent'} ({value:.0%})" if is_probability else f"{value:.2f}"


def negated(concept: str) -> str:
    """As in "no wings" for "has wings", and "not red" for "is red"."""
    if said := re.fullmatch(r"(has|is)[ _](?:an? )?(.+)", concept):
        return f"{'no' if said[1] == 'has' else 'not'} {said[2]}"
    return f"{'not' if '::' in concept else 'no'} {concept}"


def as_odds(effect: float) -> str:
    """A change of the log-odds, as a factor on the odds."""
    factor = math.exp(min(abs(effect), 20))
    figure = f"{factor:.1f}" if factor < 9.95 else f"{factor:.0f}" if factor < 1000 else "1000+"
    return f"{'÷' if effect < 0 and figure != '1.0' else '×'}{figure}"  # noqa: RUF001


def answers_frame(pictures: Sequence[Picture], answers: Sequence[Answer], concept_names: Sequence[str]) -> Any:
    pairs = zip(pictures, answers, strict=True)
    return _frame([[str(one), own.label, own.confidence, *own.concepts.values()] for one, own in pairs], concept_names)


def _frame(rows: list[list[Any]], concept_names: Sequence[str]) -> Any:
    names = [f"concept {name}" if name in _COLUMNS else name for name in concept_names]
    return import_extra("pandas", "pandas").DataFrame(rows, columns=[*_COLUMNS, *names])
