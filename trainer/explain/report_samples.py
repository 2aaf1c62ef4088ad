"""The report's sample images, each with its switches and with where its deciding concepts are."""

from typing import Any

import numpy as np

from data_shards import ImageSet
from trainer.evaluation.outputs import Outputs
from trainer.explain import figures
from trainer.explain.concept_maps import Trace
from trainer.explain.overlay import fitted, overlay
from trainer.explain.switches import switchboard_of_code
from trainer.prediction.model import StoredModel

_SAMPLES, _MISTAKES, _SIDE = 6, 2, 208


def samples(predictor: StoredModel, images: ImageSet, outputs: Outputs, levels: np.ndarray) -> list[dict[str, Any]]:
    return [_sample(predictor, images, row, levels) for row in _rows(images, outputs)]


def _sample(predictor: StoredModel, images: ImageSet, row: int, levels: np.ndarray) -> dict[str, Any]:
    image = images.image(row)
    trace = Trace.of(predictor.model, predictor.pixels(image).to(predictor.device))
    is_absent = predictor.model.concepts_are_probabilities & (trace.prediction.concepts[0] < 0.5)
    places = {
        predictor.concept_names[column]: figures.small_picture_url(overlay(image, predictor.view, found, _SIDE))
        for column in trace.deciding_concepts()
        if not is_absent[column] and (found := trace.map_of(column)).any()
    }
    whole = {"url": figures.small_picture_url(fitted(image, _SIDE)), "places": places}
    return figures.caption_of(images, row) | whole | switchboard_of_code(predictor, trace.code, levels)


def _rows(images: ImageSet, outputs: Outputs) -> list[int]:
    """Images of different predicted classes, among them up to two mistakes for the reader to mend."""
    predicted, labels = outputs.probabilities.argmax(1), images.labels
    wrong = np.flatnonzero((labels >= 0) & (labels != predicted))[:_MISTAKES].tolist()
    others = np.flatnonzero((labels < 0) | (labels == predicted))
    varied = np.sort(others[np.unique(predicted[others], return_index=True)[1]]).tolist()
    right = varied[: _SAMPLES - len(wrong)]
    return right[:2] + wrong + right[2:]  # the page folds all but the first three away
