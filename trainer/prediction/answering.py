"""Answers for loose images, which are decoded while the model works."""

import functools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from data_shards import DataError
from data_shards.errors import NoMemoryError
from data_shards.loose import find_pictures
from data_shards.progress import progress
from trainer.errors import import_extra
from trainer.evaluation.looks import with_features
from trainer.features.computing import BATCH, TYPES, FeaturePass, pooling
from trainer.models.classifier import Prediction
from trainer.models.cpu_products import quick_products
from trainer.prediction.answers import Answer, Answered, Picture, Pictures, answers_frame
from trainer.prediction.opened import OpenedModel
from trainer.storage.extras import FAMILIAR, read_extra
from trainer.trust.familiarity import Familiarity

_BATCHES_AHEAD = 3
_log = logging.getLogger(__name__)


class Answering(OpenedModel):
    def predict(self, images: Pictures) -> list[Answer]:
        """One answer for each image, in order.

        `images` is one or many of: files, folders, archives, PIL images, arrays and tensors. A torch or Hugging Face
        data set works too.
        """
        self.warn_if_poor()
        return [answer for batch in self._all_answered(images) for answer in batch.answers]

    def frame(self, images: Pictures) -> Any:
        """A pandas data frame with a row for each image: `path`, `label`, `confidence` and the concepts."""
        import_extra("pandas", "pandas")
        pictures = find_pictures(images)
        return answers_frame(pictures, self.predict(pictures), self.concept_names)

    def embed(self, images: Pictures) -> np.ndarray:
        """The backbone's features, scaled to length 1: float32 [images, features]."""
        rows = [batch.features.numpy() for batch in self._all_answered(images)]
        return np.concatenate(rows) if rows else np.empty((0, 0), np.float32)

    def pixel_batches(self, images: Pictures) -> Iterator[tuple[Sequence[Picture], Tensor]]:
        """The model's input, on its device. An image that cannot be read raises its error."""
        batches = self.in_batches(pictures := find_pictures(images))
        with progress("images", len(pictures)) as advance:
            for batch, decoded in zip(batches, self._decoded(batches), strict=True):
                if errors := [error for error in decoded if isinstance(error, DataError)]:
                    raise errors[0]
                yield batch, torch.cat([own for own in decoded if isinstance(own, Tensor)]).to(self.device)
                advance(len(batch))

    def unfamiliar(self, images: Pictures) -> list[float]:
        """For each image, from 0 to 1: higher the less it is like any class."""
        return [value for batch in self._all_answered(images, unfamiliar=True) for value in batch.unfamiliar]

    def in_batches(self, pictures: Sequence[Picture]) -> list[Sequence[Picture]]:
        size = BATCH.get(self.device.type, BATCH["cpu"])
        return [pictures[start : start + size] for start in range(0, len(pictures), size)]

    def answer_batches(
        self, batches: Sequence[Sequence[Picture]], unfamiliar: bool = False, precision: str = "fp32"
    ) -> Iterator[Answered]:
        """Every answer for a loose image comes from here. Images are decoded while the model works."""
        forward = self._forward(precision, sum(map(len, batches)))
        for pictures, decoded in zip(batches, self._decoded(batches), strict=True):
            read = [(one, own) for one, own in zip(pictures, decoded, strict=True) if isinstance(own, Tensor)]
            answers: list[Answer] = []
            scores: list[float] = []
            logits = features = torch.empty(0, 0)
            if read:
                with torch.no_grad():
                    prediction, _, unit = forward(torch.cat([own for _, own in read]).to(self.device))
                    scores = self._unfamiliarity(prediction, unit) if unfamiliar else []
                answers, logits, features = self.answers(prediction), prediction.logits.float().cpu(), unit.cpu()
            errors = [error for error in decoded if isinstance(error, DataError)]
            yield Answered([picture for picture, _ in read], answers, scores, errors, logits, features)

    def _forward(self, precision: str, count: int) -> Callable[[Tensor], tuple[Prediction, Tensor, Tensor]]:
        """For a pass over `count` images. A frozen backbone runs as in the feature pass, and its head in float32."""
        how, backbone = FeaturePass(self.device, precision), self.model.first_backbone()
        is_frozen, dtype = self.description.stored_features, TYPES[how.arithmetic]
        pooled = pooling([(backbone, self.view.size)], count, how) if is_frozen else None

        def forward(pixels: Tensor) -> tuple[Prediction, Tensor, Tensor]:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                if pooled is None:
                    with quick_products(self.device):
                        prediction, features, unit = with_features(self.model, pixels)
                    return Prediction(*(part.float() for part in prediction)), features, unit.float()
                stored = pooled(backbone, pixels).float()
            return with_features(self.model, stored)

        return forward

    def predict_with_unfamiliar(self, pixels: Tensor) -> tuple[Prediction, list[float]]:
        prediction, _, unit = with_features(self.model, pixels)
        return prediction, self._unfamiliarity(prediction, unit)

    def _unfamiliarity(self, prediction: Prediction, unit: Tensor) -> list[float]:
        if self._familiarity is None:
            return (1 - prediction.logits.softmax(1).amax(1)).tolist()
        return self._familiarity.unfamiliar(unit).tolist()

    @functools.cached_property
    def _familiarity(self) -> Familiarity | None:
        if tensors := read_extra(self.folder, self.description, FAMILIAR):
            return Familiarity(**tensors)
        _log.warning(
            "This model keeps no features of its classes, so `unfamiliar` is only 1 - confidence, which tells "
            "little. Run its training command again to add one; that does not train it anew."
        )
        return None

    def answers(self, prediction: Prediction) -> list[Answer]:
        answers, names, columns = [], self.concept_names, self.categories
        for row, values in zip(prediction.logits.softmax(1).tolist(), prediction.concepts.tolist(), strict=True):
            probabilities, concepts = (
                dict(zip(self.class_names, row, strict=True)),
                dict(zip(names, values, strict=True)),
            )
            label = max(probabilities, key=probabilities.__getitem__)
            categories = {name: max(own, key=lambda value: concepts[own[value]]) for name, own in columns.items()}
            answers.append(Answer(label, probabilities[label], probabilities, concepts, categories))
        return answers

    def _all_answered(self, images: Pictures, unfamiliar: bool = False) -> Iterator[Answered]:
        pictures = find_pictures(images)
        with progress("images", len(pictures)) as advance:
            for batch in self.answer_batches(self.in_batches(pictures), unfamiliar):
                if batch.unreadable:
                    raise batch.unreadable[0]
                yield batch
                advance(len(batch.pictures))

    def _decoded(self, batches: Sequence[Sequence[Picture]]) -> Iterator[list[Tensor | DataError]]:
        def decode(picture: Picture) -> Tensor | DataError:
            try:
                return self.pixels(picture)
            except NoMemoryError:
                raise
            except DataError as error:
                return error

        pool, started = ThreadPoolExecutor(joblib.cpu_count()), deque[Iterator[Tensor | DataError]]()
        try:
            for batch in batches:
                started.append(pool.map(decode, batch))
                if len(started) > _BATCHES_AHEAD:
                    yield list(started.popleft())
            yield from map(list, started)
        finally:
            pool.shutdown(cancel_futures=True)
