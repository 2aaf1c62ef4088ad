"""A stored model, ready to use."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards import ImageSet, eval_pixels, find_images, load_image
from trainer.errors import InputError
from trainer.evaluation.metrics import score
from trainer.evaluation.outputs import Outputs, collect_outputs
from trainer.models.classifier import Classifier, Prediction
from trainer.models.store import Description, find_model, load_model

Picture = str | os.PathLike[str] | Image.Image
BATCH_SIZE = 64


@dataclass(frozen=True)
class Answer:
    label: str
    confidence: float
    probabilities: dict[str, float]
    concepts: dict[str, float]
    """Each concept's probability, or its activation if the model's concepts are not probabilities."""


class Predictor:
    def __init__(self, model: Classifier, description: Description, folder: Path, device: torch.device) -> None:
        self.model, self.description, self.folder, self.device = model.to(device), description, folder, device
        self.view = description.view.at(description.spec.image_size)

    @classmethod
    def open(cls, path: str | os.PathLike[str], device: str | None = None) -> "Predictor":
        folder = find_model(Path(path).expanduser())
        return cls(*load_model(folder), folder, _device(device))

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.spec.class_names

    @property
    def concept_names(self) -> tuple[str, ...]:
        return self.model.concept_names

    @torch.no_grad()
    def predict(self, images: Picture | Iterable[Picture]) -> list[Answer]:
        """One answer per image, for files, folders or PIL images."""
        return [answer for pixels in self._batches(images) for answer in self.answers(self.model(pixels))]

    def evaluate(self, images: ImageSet) -> dict[str, Any]:
        """The scores of metrics.json, on the images that have a class label."""
        images = self.aligned(images)
        images = images.subset(np.flatnonzero(images.labels >= 0))
        if not len(images):
            raise InputError(f"{images.title} has no class labels to score against. Use `predict` for such images.")
        return score(self.outputs(images), images, self.model)

    def aligned(self, images: ImageSet) -> ImageSet:
        """The set, numbered as this model's classes and labelled concepts are."""
        return images.aligned_to(self.class_names, self.description.spec.concept_names)

    @torch.no_grad()
    def outputs(self, images: ImageSet) -> Outputs:
        return collect_outputs(self.model, images, self.view, BATCH_SIZE, self.device)

    def pixels(self, image: Picture) -> Tensor:
        """The model's input for one image: [1, 3, size, size] in 0..1, on the CPU."""
        if not isinstance(image, str | os.PathLike | Image.Image):
            raise InputError(f"Give a path or a PIL image, not {type(image).__name__}.")
        return eval_pixels([image if isinstance(image, Image.Image) else load_image(Path(image))], self.view)

    def answers(self, prediction: Prediction) -> list[Answer]:
        answers = []
        for row, concepts in zip(prediction.logits.softmax(1).tolist(), prediction.concepts.tolist(), strict=True):
            probabilities = dict(zip(self.class_names, row, strict=True))
            label = max(probabilities, key=probabilities.__getitem__)
            answers.append(
                Answer(label, probabilities[label], probabilities, dict(zip(self.concept_names, concepts, strict=True)))
            )
        return answers

    def _batches(self, images: Picture | Iterable[Picture]) -> Iterator[Tensor]:
        given = [images] if isinstance(images, str | os.PathLike | Image.Image) else list(images)
        pictures: list[Picture] = []
        for item in given:
            pictures += find_images([Path(item)]) if isinstance(item, str | os.PathLike) else [item]
        for start in range(0, len(pictures), BATCH_SIZE):
            yield torch.cat([self.pixels(picture) for picture in pictures[start : start + BATCH_SIZE]]).to(self.device)


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"This machine has no GPU {name!r}. Use --device cpu.")
    return device
