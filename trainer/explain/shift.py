"""Does a concept behave in the target as in the source? It needs no target label.

Only images of the same predicted class are compared, so other class shares alone are no shift.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

FEWEST_IMAGES = 15
_FEWEST_IN_A_CLASS = 3
_SHIFTED, _SAME_BELOW = 0.15, 0.3
_SHUFFLES, _CHANCE = 200, 0.99
_CLASSES_NAMED = 2


@dataclass(frozen=True)
class ClassRates:
    label: int
    source: float
    target: float
    target_images: int


@dataclass(frozen=True)
class Shift:
    verdict: Literal["same", "shifted", "cannot tell"]
    size: float
    """The share of the concept's appearances that only one domain has, less what chance alone would give."""
    changed_most: tuple[ClassRates, ...] = ()


def concept_shifts(
    source: np.ndarray, source_classes: np.ndarray, target: np.ndarray, target_classes: np.ndarray
) -> list[Shift]:
    """From each image's strengths, [images, K] with 0 for "off" and 1 for "on", and its predicted class."""
    classes = 1 + max(source_classes.max(), target_classes.max())
    sizes = np.stack([np.bincount(labels, minlength=classes) for labels in (source_classes, target_classes)])
    hits = np.zeros((2, classes, source.shape[1]), np.int64)
    means = np.zeros(hits.shape)
    for domain, (strengths, labels) in enumerate(((source, source_classes), (target, target_classes))):
        np.add.at(hits[domain], labels, strengths >= 0.5)
        np.add.at(means[domain], labels, strengths.clip(0, 1) / sizes[domain, labels, None])
    moved, shifts = np.abs(means[0] - means[1]), []
    for column in range(source.shape[1]):
        own = hits[..., column]
        labels = np.flatnonzero((sizes.min(0) >= _FEWEST_IN_A_CLASS) & own.any(0))
        shifts.append(_shift(labels, sizes[:, labels], own[:, labels], moved[labels, column], int(own[1].sum())))
    return shifts


def _shift(labels: np.ndarray, sizes: np.ndarray, hits: np.ndarray, moved: np.ndarray, all_target_hits: int) -> Shift:
    """`sizes` and `hits` are [2, classes], the source's first. `moved` is each class's change of mean strength."""
    rates, weights = hits / sizes, sizes.min(0)
    appearances = weights @ rates.max(0)
    if appearances < FEWEST_IMAGES:
        return Shift("cannot tell", 0.0)
    # Where a concept hovers about its threshold, a slight move would change the rate wholly.
    gaps = weights * np.minimum(np.abs(rates[0] - rates[1]), 2 * moved) / appearances

    # What the same images give when each class's are dealt to the two domains at random.
    total = hits.sum(0)
    dealt = np.random.default_rng(0).hypergeometric(total, sizes.sum(0) - total, sizes[0], (_SHUFFLES, len(total)))
    by_chance = np.abs(dealt / sizes[0] - (total - dealt) / sizes[1]) @ weights / appearances
    size = max(0.0, float(gaps.sum() - by_chance.mean()))
    if size >= _SHIFTED and gaps.sum() > np.quantile(by_chance, _CHANCE):
        worst = [place for place in np.argsort(-gaps)[:_CLASSES_NAMED] if gaps[place] >= gaps.max() / 3]
        changed = (ClassRates(int(labels[c]), rates[0, c], rates[1, c], int(sizes[1, c])) for c in worst)
        return Shift("shifted", size, tuple(changed))
    # No sign of a shift is not yet a sign of none: the images must be enough, and most must have been compared.
    is_settled = size + 2 * by_chance.std() < _SAME_BELOW and 2 * hits[1].sum() >= all_target_hits
    return Shift("same" if is_settled else "cannot tell", size)
