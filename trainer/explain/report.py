"""One HTML file that explains a run to a reader who does not program."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from data_shards import ImageSet, eval_pixels
from trainer.errors import InputError
from trainer.evaluation.metrics import score
from trainer.evaluation.outputs import Outputs
from trainer.evaluation.prototypes import thumbnail
from trainer.explain import figures
from trainer.explain.diagnosis import Diagnosis, diagnose, look_at, map_points
from trainer.explain.switches import switch_levels, switchboard
from trainer.files import written
from trainer.prediction import StoredModel
from trainer.storage.run_data import RunData, open_run_data

SEARCHED_FOR_PROTOTYPES, SCORED_FOR_CURVES = 10_000, 2000
_SAMPLES, _MISTAKES, _PROTOTYPES, _BINS, _LARGEST_TABLE = 6, 12, 5, 10, 25


def write_report(predictor: StoredModel, out: Path, data_changes: dict[str, str]) -> None:
    """`data_changes` replaces settings of the run's `data` section, for data that has moved or is new."""
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name an HTML file.")
    data = open_run_data(predictor.folder.parent, predictor.description, data_changes)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    with written(out) as stream:
        page = templates.get_template("report.html").render(_content(predictor, data))
        stream.write(page.encode(errors="backslashreplace"))


def _content(predictor: StoredModel, data: RunData) -> dict[str, Any]:
    model, splits = predictor.model, data.splits
    source = predictor.aligned(splits.source)
    test, overlap = predictor.scorable(splits.test) if splits.test else (None, {})
    target = splits.target or test
    diagnosis = diagnose(predictor, source, target) if target else None
    source_concepts = (diagnosis.source if diagnosis else look_at(predictor, source)).concepts
    outputs = predictor.outputs(test) if test else None
    concepts = _concepts(predictor, source, target, test, source_concepts, diagnosis) if model.concept_names else []
    content: dict[str, Any] = {
        "title": predictor.folder.resolve().parent.name,
        "description": predictor.description,
        "model": model,
        "class_names": predictor.class_names,
        "protocol": splits.protocol | overlap,
        "replaced": data.replaced,
        "source_is_verified": data.source_is_verified,
        "tested_in_source": _count_in_source(test, data) if test else 0,
        "scored_on": "development" if splits.test_is_development else "test",
        "colours": figures.COLOURS,
        "diagnosis": diagnosis,
        "map": _map(diagnosis) if diagnosis else None,
        "concepts": concepts,
        "results": _results(predictor, test, outputs) if test and outputs else None,
        "samples": [],
    }
    if model.class_reads_concepts:
        shown = test or predictor.aligned(target or source)
        rows = _sample_rows(shown, outputs or predictor.outputs(_first(shown, 200)))
        levels = switch_levels(predictor, source_concepts)
        content["samples"] = [
            _picture(shown, row, 160) | switchboard(predictor, eval_pixels([shown.image(row)], predictor.view), levels)
            for row in rows
        ]
    return content


def _count_in_source(test: ImageSet, data: RunData) -> int:
    parts = (data.splits.source, data.splits.source_validation)
    return int(np.isin(test.content_ids, np.concatenate([part.content_ids for part in parts if part])).sum())


def _first(images: ImageSet, count: int) -> ImageSet:
    return images.subset(np.arange(min(len(images), count)))


def _picture(images: ImageSet, row: int, side: int) -> dict[str, Any]:
    label = images.labels[row]
    return {
        "url": figures.picture_url(thumbnail(images, row, side)),
        "file": images.name(row),
        "truth": images.class_names[label] if label >= 0 else None,
    }


def _map(diagnosis: Diagnosis) -> str | None:
    points = map_points(diagnosis)
    predicted = diagnosis.source.probabilities.argmax(1), diagnosis.target.probabilities.argmax(1)
    return figures.figure_url(figures.domain_map(points, predicted)) if points else None


def _results(predictor: StoredModel, test: ImageSet, outputs: Outputs) -> dict[str, Any]:
    names = predictor.class_names
    predicted, confidence = outputs.probabilities.argmax(1), outputs.probabilities.max(1)
    counts = np.zeros((len(names),) * 2, np.int64)
    np.add.at(counts, (test.labels, predicted), 1)
    used = np.flatnonzero(counts.any(0) | counts.any(1))
    counts, names = counts[np.ix_(used, used)], tuple(names[label] for label in used)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    confused = [(int(n), names[t], names[p]) for (t, p), n in np.ndenumerate(counts) if n and t != p]
    wrong = [row for row in np.argsort(-confidence).tolist() if predicted[row] != test.labels[row]]
    curves = None
    correctable = predictor.model.class_reads_concepts and predictor.model.labelled_concepts
    if correctable and (_first(test, SCORED_FOR_CURVES).concepts >= 0).any():
        curves = predictor.intervention_curves(_first(test, SCORED_FOR_CURVES))
    return {
        "scores": score(outputs, test, predictor.model),
        "names": names,
        "counts": counts.tolist(),
        "shares": shares.tolist(),
        "confusion": figures.figure_url(figures.confusion_figure(shares)) if len(names) > _LARGEST_TABLE else None,
        "confused": sorted(confused, reverse=True)[:10],
        "mistakes": [
            _picture(test, row, 96) | {"label": predictor.class_names[predicted[row]], "confidence": confidence[row]}
            for row in wrong[:_MISTAKES]
        ],
        "curves": curves and figures.figure_url(figures.intervention_figure(curves)),
        "all_corrected": curves and curves["curves"]["random"]["class_accuracy"][-1],
    }


def _sample_rows(images: ImageSet, outputs: Outputs) -> list[int]:
    """Images of different predicted classes, among them up to two mistakes for the reader to mend."""
    predicted = outputs.probabilities.argmax(1)
    labels = images.labels[: len(predicted)]
    wrong = np.flatnonzero((labels >= 0) & (labels != predicted))[:2].tolist()
    others = np.flatnonzero((labels < 0) | (labels == predicted))
    varied = np.sort(others[np.unique(predicted[others], return_index=True)[1]]).tolist()
    return varied[: _SAMPLES - len(wrong)] + wrong


def _concepts(
    predictor: StoredModel,
    source: ImageSet,
    target: ImageSet | None,
    test: ImageSet | None,
    source_concepts: np.ndarray,
    diagnosis: Diagnosis | None,
) -> list[dict[str, Any]]:
    """Per concept and domain: its prototypes, its histogram, and how often it is predicted and true."""
    domains: dict[str, tuple[ImageSet, np.ndarray, ImageSet | None]] = {"source": (source, source_concepts, source)}
    if target is not None and diagnosis is not None:
        domains["target"] = (target, diagnosis.target.concepts, test)
    together = np.concatenate([values for _, values, _ in domains.values()])
    are_probabilities = predictor.model.concepts_are_probabilities
    concepts: list[dict[str, Any]] = [{"name": name, "domains": {}} for name in predictor.concept_names]
    for domain, (images, values, labelled) in domains.items():
        prototypes = predictor.prototypes(_first(images, SEARCHED_FOR_PROTOTYPES), _PROTOTYPES)
        for column, concept in enumerate(concepts):
            span = (0, 1) if are_probabilities else (together[:, column].min(), together[:, column].max() + 1e-3)
            histogram = np.histogram(values[:, column].astype(np.float64), _BINS, span)[0]
            has_truth = labelled is not None and column < predictor.model.labelled_concepts
            truth = labelled.concepts[:, column] if labelled is not None and has_truth else np.empty(0)
            concept["domains"][domain] = {
                "pictures": [_picture(images, found.row, 56) for found in prototypes[concept["name"]]],
                "bars": (histogram / len(values)).tolist(),
                "predicted": (values[:, column] >= 0.5).mean() if are_probabilities else values[:, column].mean(),
                "true": truth[truth >= 0].mean() if (truth >= 0).any() else None,
            }
    return concepts
