"""Scores over a whole set. None depends on the batch size or the order."""

from typing import Any

import numpy as np
from scipy.special import entr

from data_shards import ImageSet
from trainer.evaluation.fidelity import fidelity
from trainer.evaluation.outputs import Outputs
from trainer.models.classifier import Classifier
from trainer.trust.calibration import calibration_error


def score(outputs: Outputs, images: ImageSet, model: Classifier) -> dict[str, Any]:
    """Every score that the images' labels allow. `images` is numbered as the model is."""
    scores = class_scores(outputs.probabilities.argmax(1), images.labels, images.class_names)
    scores["calibration_error"] = calibration_error(outputs.probabilities, images.labels)
    labelled = model.labelled_concepts
    if labelled and (images.concepts >= 0).any():
        scores |= concept_scores(outputs.concepts[:, :labelled] >= 0.5, images.concepts)
        scores |= concept_auc(outputs.concepts[:, :labelled], images.concepts)
    if outputs.concepts.shape[1] > 2:
        scores |= fidelity(outputs.concepts, images.labels)
    return scores


def class_scores(predicted: np.ndarray, labels: np.ndarray, class_names: tuple[str, ...]) -> dict[str, Any]:
    right = predicted == labels
    per_class = {class_names[label]: float(right[labels == label].mean()) for label in np.unique(labels)}
    return {
        "n": len(labels),
        "accuracy": float(right.mean()),
        "mean_class_accuracy": float(np.mean(list(per_class.values()))),
        "class_accuracy": per_class,
    }


def concept_scores(predicted: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Accuracy and F1 over the known entries (-1 is unknown), beside those of always answering "absent"."""
    known = truth >= 0
    counted = known.any(0)
    excess = ((predicted & known).sum(0) - (truth == 1).sum(0))[counted] / known.sum(0)[counted]
    return {
        "concept_accuracy": float((predicted == truth)[known].mean()),
        "concept_accuracy_always_absent": float((truth == 0)[known].mean()),
        "concept_f1": concept_f1(predicted, truth),
        "concept_f1_always_absent": concept_f1(np.zeros_like(predicted), truth),
        "concept_share_error": float(np.abs(excess).mean()),
    }


def concept_f1(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Each concept's mean F1 over "present" and "absent", where they occur or are predicted; then the mean."""
    known = truth >= 0
    mistakes = ((predicted != truth) & known).sum(0)
    hits = np.stack([((predicted == value) & (truth == value)).sum(0) for value in (0, 1)])
    counted = 2 * hits + mistakes
    per_value = np.ma.masked_where(counted == 0, 2 * hits / np.maximum(counted, 1))
    return float(per_value.mean(0).mean())


def concept_auc(values: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """The mean over the concepts that are both present and absent, if there are any."""
    areas = []
    for own, known in zip(values.T, truth.T, strict=True):
        present, absent = own[known == 1], np.sort(own[known == 0])
        if len(present) and len(absent):
            below = np.searchsorted(absent, present, "left") + np.searchsorted(absent, present, "right")
            areas.append(below.mean() / (2 * len(absent)))
    return {"concept_auc": float(np.mean(areas))} if areas else {}


def never_predicted(probabilities: np.ndarray, class_names: tuple[str, ...]) -> list[str]:
    return [class_names[label] for label in np.setdiff1d(np.arange(len(class_names)), probabilities.argmax(1))]


def information(probabilities: np.ndarray) -> float:
    """Mutual information between image and predicted class, in nats: high if predictions are sure and varied."""
    return float(entr(probabilities.mean(0)).sum() - entr(probabilities).sum(1).mean())


def collapse_warning(probabilities: np.ndarray, source_labels: np.ndarray, class_names: tuple[str, ...]) -> str | None:
    """Speaks up when the predictions use, in effect, fewer than half the classes that the source's labels do."""
    predicted, expected = (np.bincount(labels) / len(labels) for labels in (probabilities.argmax(1), source_labels))
    used, available = np.exp(entr(predicted).sum()), min(np.exp(entr(expected).sum()), len(probabilities) / 2)
    if used - 1 >= (available - 1) * 0.45:
        return None
    return (
        f"{predicted.max():.0%} of the target images are called {class_names[predicted.argmax()]!r}, and the answers "
        "fall into far fewer classes than the source's labels do. Unless the target really is that "
        "uneven, the predictions have collapsed."
    )
