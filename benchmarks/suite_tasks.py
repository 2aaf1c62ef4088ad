"""The suite's tasks, and the harder variants that are drawn from each."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from data_shards import ImageSet

FOLDERS = {
    **{name: f"far/blood_cells/{name}" for name in ("barcelona", "bccd", "cellavision")},
    **{name: f"far/land_cover/{name}" for name in ("aerial", "sentinel")},
    **{name: f"far/solar_cells/{name}" for name in ("mono", "poly")},
    **{name: f"far/steel_defects/{name}" for name in ("neu", "xsdd")},
    **{name: f"office31/{name}" for name in ("amazon", "webcam")},
    **{name: f"pacs/{name}" for name in ("photo", "sketch", "cartoon")},
}


class Task(NamedTuple):
    source: str
    target: str
    tuned_on: bool
    """Whether its scores were in view while the method was designed. docs/results.md says when the others' were."""

    @property
    def name(self) -> str:
        return f"{self.source} to {self.target}"

    @property
    def is_far(self) -> bool:
        return FOLDERS[self.source].startswith("far/")


def _tasks(names: str, tuned_on: bool) -> list[Task]:
    pairs = (name.split(" to ") for name in names.split(", "))
    return [Task(source, target, tuned_on) for source, target in pairs]


TASKS = [
    *_tasks("barcelona to bccd, bccd to barcelona, barcelona to cellavision", True),
    *_tasks("aerial to sentinel, sentinel to aerial, mono to poly, poly to mono, neu to xsdd", True),
    *_tasks("xsdd to neu", True),
    *_tasks("cellavision to barcelona, bccd to cellavision, cellavision to bccd", False),
    *_tasks("amazon to webcam, webcam to amazon, photo to sketch, sketch to photo, photo to cartoon", True),
    *_tasks("cartoon to photo, cartoon to sketch, sketch to cartoon", False),
]


@dataclass
class Draw:
    source: ImageSet
    target: ImageSet
    test: ImageSet
    settings: dict[str, Any] = field(default_factory=dict)


Variant = Callable[[ImageSet, ImageSet, np.random.Generator], Draw | None]


def plain(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    return Draw(source, target, target)


def five_labels(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    return Draw(source, target, target, {"data.shots": 5, "data.validation_shots": 0})


def given_shares(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    shares = zip(target.class_names, np.bincount(target.labels).tolist(), strict=True)
    return Draw(source, target, target, {"adapt.shares": [f"{name}={count}" for name, count in shares]})


def skewed(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    """The classes, in a random order, keep from all to a tenth of their images."""
    kept = random.permutation(np.geomspace(1, 0.1, len(target.class_names)))
    return plain(source, target.subset(random.random(len(target)) < kept[target.labels]), random)


def absent(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw | None:
    """A third of the classes stay, and at least two."""
    count = len(target.class_names)
    present = random.permutation(count)[: max(2, round(count / 3))]
    return plain(source, target.subset(np.isin(target.labels, present)), random) if count > 2 else None


def unknown(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw | None:
    """A quarter of the classes leave the source, and stay in the target unscored."""
    count = len(target.class_names)
    known = random.permutation(count)[: round(0.75 * count)]
    source, test = (images.subset(np.isin(images.labels, known)) for images in (source, target))
    return Draw(source, target, test) if count > 2 else None


def fifty_images(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    """The others are scored, as new images."""
    seen, new = np.split(random.permutation(len(target)), [50])
    return Draw(source, target.subset(seen), target.subset(new))


def unseen(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    """Two thirds are the target, and the others are scored, as new images."""
    new = random.permutation(len(target)) % 3 == 0
    return Draw(source, target.subset(~new), target.subset(new))


def same_domain(source: ImageSet, target: ImageSet, random: np.random.Generator) -> Draw:
    """One half of the source is the other's target."""
    first = random.permutation(len(source)) % 2 == 0
    return plain(source.subset(first), source.subset(~first), random)


_ALL = plain, five_labels, given_shares, unseen, skewed, absent, unknown, fifty_images, same_domain
VARIANTS: dict[str, Variant] = {variant.__name__: variant for variant in _ALL}
