"""What the report can say only with test labels: scores, confusions, mistakes and correction curves."""

from typing import Any

import numpy as np

from data_shards import ImageSet
from trainer.evaluation.metrics import score
from trainer.evaluation.outputs import Outputs
from trainer.explain import figures
from trainer.explain.survey import head_of
from trainer.prediction.model import StoredModel

SCORED_FOR_CURVES = 2000
_MISTAKES, _MISTAKE_SIDE, _LARGEST_TABLE, _CONFUSIONS = 12, 128, 25, 10


def results(predictor: StoredModel, test: ImageSet, outputs: Outputs) -> dict[str, Any]:
    names, scores = predictor.class_names, score(outputs, test, predictor.model)
    predicted, confidence = outputs.probabilities.argmax(1), outputs.probabilities.max(1)
    wrong = [row for row in np.argsort(-confidence).tolist() if predicted[row] != test.labels[row]]
    mistakes = [
        figures.thumbnail_of(test, row, _MISTAKE_SIDE) | {"label": names[predicted[row]], "confidence": confidence[row]}
        for row in wrong[:_MISTAKES]
    ]
    sizes = dict(zip(names, np.bincount(test.labels, minlength=len(names)).tolist(), strict=True))
    by_class = [(accuracy, name, sizes[name]) for name, accuracy in scores["class_accuracy"].items()]
    by_class.sort(key=lambda row: (row[0], -row[2]))
    parts = {"scores": scores, "by_class": by_class, "mistakes": mistakes}
    return parts | _confusion(names, test.labels, predicted) | _curves(predictor, head_of(test, SCORED_FOR_CURVES))


def _confusion(class_names: tuple[str, ...], labels: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    counts = np.zeros((len(class_names),) * 2, np.int64)
    np.add.at(counts, (labels, predicted), 1)
    used = np.flatnonzero(counts.any(0) | counts.any(1))
    counts, names = counts[np.ix_(used, used)], [class_names[label] for label in used]
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    confused = [(int(counts[t, p]), names[t], names[p]) for t, p in np.argwhere(counts) if t != p]
    return {
        "names": names,
        "counts": counts,
        "shares": shares,
        "confusion": figures.figure_url(figures.confusion_figure(shares)) if len(names) > _LARGEST_TABLE else None,
        "confused": sorted(confused, reverse=True)[:_CONFUSIONS],
    }


def _curves(predictor: StoredModel, test: ImageSet) -> dict[str, Any]:
    if not (predictor.model.class_reads_concepts and predictor.model.labelled_concepts and (test.concepts >= 0).any()):
        return {"curves": None}
    curves = predictor.intervention_curves(test)
    return {
        "curves": figures.figure_url(figures.intervention_figure(curves)),
        "all_corrected": curves["curves"]["random"]["class_accuracy"][-1],
        "correctable": int((test.concepts >= 0).any(0).sum()),
    }
