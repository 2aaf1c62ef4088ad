"""The images that show each concept most strongly."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from data_shards import ImageSet
from trainer.models.classifier import Classifier


@dataclass(frozen=True)
class Prototype:
    row: int
    """Its place in the image set: `images.image(row)` opens it."""
    name: str
    activation: float


class Strongest:
    """Keeps each concept's top `count` rows as batches stream past. A tie goes to the earlier image."""

    def __init__(self, count: int, concepts: int) -> None:
        self.count = count
        self.activations, self.rows = np.empty((0, concepts), np.float32), np.empty((0, concepts), np.int64)

    def add(self, activations: np.ndarray, rows: np.ndarray) -> None:
        candidates = np.concatenate([self.rows, np.broadcast_to(rows[:, None], activations.shape)])
        activations = np.concatenate([self.activations, activations])
        best = np.argsort(-activations, axis=0, kind="stable")[: self.count]
        self.activations, self.rows = np.take_along_axis(activations, best, 0), np.take_along_axis(candidates, best, 0)

    def prototypes(self, images: ImageSet) -> list[list[Prototype]]:
        return [
            [Prototype(row, images.name(row), activation) for row, activation in zip(rows, activations, strict=True)]
            for rows, activations in zip(self.rows.T.tolist(), self.activations.T.tolist(), strict=True)
        ]


def most_relevant(model: Classifier, concepts: Tensor, contributions: Tensor) -> int:
    """An absent concept can give most to a class, but its prototypes would show what the image lacks."""
    present = concepts >= (0.5 if model.concepts_are_probabilities else 0)
    return int(contributions.masked_fill(~present & present.any(), -math.inf).argmax())


def thumbnail(images: ImageSet, row: int, side: int) -> Image.Image:
    return ImageOps.fit(images.image(row), (side, side))
