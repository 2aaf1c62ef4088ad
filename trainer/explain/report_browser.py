"""The target's images as the reader browses them: by class, concept and confidence."""

from typing import Any

import numpy as np

from trainer.explain import figures
from trainer.explain.survey import Survey

_IMAGES, _SIDE = 400, 64
_AS_A_RULE = 0.8


def usual_values(strengths: np.ndarray, answers: np.ndarray, classes: int) -> np.ndarray:
    """[classes, K]: 1 where a class's images have a concept as a rule, 0 where they lack it, and otherwise -1."""
    members = answers == np.arange(classes)[:, None]
    with np.errstate(invalid="ignore"):
        rates = members @ (strengths >= 0.5).astype(float) / members.sum(1, keepdims=True)
    return np.select([rates >= _AS_A_RULE, rates <= 1 - _AS_A_RULE], [1, 0], -1)


def disagreements(strengths: np.ndarray, answers: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """bool [N, K]: the image's concept is not what its class has as a rule."""
    return (usual[answers] >= 0) & (usual[answers] != (strengths >= 0.5))


def browsed(survey: Survey, strengths: np.ndarray, unusual: np.ndarray) -> list[dict[str, Any]]:
    return [
        figures.thumbnail_of(survey.images, row, _SIDE)
        | {
            "label": int(probabilities.argmax()),
            "confidence": round(float(probabilities.max()), 3),
            "present": np.flatnonzero(strengths[row] >= 0.5).tolist(),
            "unusual": np.flatnonzero(unusual[row]).tolist(),
        }
        for row, probabilities in enumerate(survey.outputs.probabilities[:_IMAGES])
    ]
