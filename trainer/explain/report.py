"""One HTML file that explains a run to a reader who does not program."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from data_shards import ImageSet
from trainer.adaptation.kinds import fair_sample
from trainer.errors import InputError
from trainer.explain import figures
from trainer.explain.diagnosis import Diagnosis, compare, map_points
from trainer.explain.findings import read_findings
from trainer.explain.report_browser import browsed
from trainer.explain.report_concepts import concept_cards, strengths_of, unusual_in
from trainer.explain.report_samples import samples
from trainer.explain.report_scores import results
from trainer.explain.survey import Survey, head_of, outputs_beside, survey
from trainer.explain.switches import switch_levels
from trainer.plumbing.files import written
from trainer.prediction.answers import as_odds, negated
from trainer.prediction.model import StoredModel
from trainer.storage.run_data import RunData, open_run_data

SURVEYED = 10_000
_EXAMPLES, _EXAMPLE_SIDE = 5, 96


def write_report(predictor: StoredModel, out: Path, data_changes: dict[str, str]) -> None:
    """`data_changes` replaces settings of the run's `data` section, for data that has moved or is new."""
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name an HTML file.")
    data = open_run_data(predictor.run_dir, predictor.description, data_changes)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda share, digits=1: f"{share:.{digits}%}"
    templates.filters |= {"odds": as_odds, "negated": negated}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    with written(out) as stream:
        page = templates.get_template("report.html").render(_content(predictor, data))
        stream.write(page.encode(errors="backslashreplace"))


def _content(predictor: StoredModel, data: RunData) -> dict[str, Any]:
    model, splits = predictor.model, data.splits
    findings = read_findings(predictor, target_is_the_runs="target" not in data.replaced)
    test, overlap = predictor.scorable(splits.test) if splits.test else (None, {})
    # A run that went on from another may have no source images.
    sets = {"source": splits.source, "target": splits.target or test}
    surveys = {
        name: survey(predictor, predictor.aligned(head_of(images, SURVEYED))) for name, images in sets.items() if images
    }
    if not surveys:
        raise InputError("The run has no images to report on. Give --source or --target.")
    home, newest = surveys.get("source") or surveys["target"], surveys.get("target") or surveys["source"]
    diagnosis = compare(predictor, home.sample, newest.sample, home.images.labels) if len(surveys) == 2 else None
    shown, outputs = (test, outputs_beside(predictor, test, newest)) if test else (newest.images, newest.outputs)
    levels = switch_levels(predictor, home.outputs.concepts)
    return {
        "title": predictor.run_dir.resolve().name,
        "description": predictor.description,
        "model": model,
        "class_names": predictor.class_names,
        "protocol": splits.protocol | overlap,
        "source_images": len(splits.source),
        "replaced": data.replaced,
        "source_is_verified": data.source_is_verified,
        "scored_on": "development" if splits.test_is_development else "test",
        "colours": figures.COLOURS,
        "findings": findings,
        "examples": [_examples(own.images) for own in surveys.values()] if diagnosis else [],
        "diagnosis": diagnosis,
        "map": _map(diagnosis) if diagnosis else None,
        "concepts": concept_cards(predictor, surveys, test, levels, findings.concepts) if model.concept_names else [],
        "has_parts": newest.places is not None,
        "browser": _browser(surveys, levels),
        "edit": _edit_command(predictor) if predictor.has_run and len(splits.source) else None,
        "concept_names": predictor.concept_names,
        "results": results(predictor, test, outputs) if test else None,
        "samples": samples(predictor, shown, outputs, levels) if model.class_reads_concepts else [],
    }


def _browser(surveys: dict[str, Survey], levels: np.ndarray) -> dict[str, Any]:
    domain, own = [*surveys.items()][-1]
    images = browsed(own, strengths_of(own, levels), unusual_in(surveys, levels))
    return {"domain": domain, "images": images, "is_sample": len(images) < len(own.images)}


def _edit_command(predictor: StoredModel) -> tuple[str, str] | None:
    """What stands before and after the concepts."""
    run_dir = predictor.run_dir if predictor.run_dir.name not in ("", "..") else predictor.run_dir.resolve()
    run = f"./{run_dir}" if str(run_dir).startswith("-") else str(run_dir)
    command = shlex.join(["conceptshift", "edit", run]), shlex.join(["--out", f"{run}-edited"])
    return command if predictor.description.method == "adapt" else None


def _examples(images: ImageSet) -> list[str]:
    some = fair_sample(images, _EXAMPLES)
    return [figures.thumbnail_of(some, row, _EXAMPLE_SIDE)["url"] for row in range(len(some))]


def _map(diagnosis: Diagnosis) -> str | None:
    points = map_points(diagnosis)
    predicted = diagnosis.source.probabilities.argmax(1), diagnosis.target.probabilities.argmax(1)
    return figures.figure_url(figures.domain_map(points, predicted)) if points else None
