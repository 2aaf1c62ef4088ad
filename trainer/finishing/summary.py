"""The last lines of a run."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from data_shards.errors import some_of
from trainer.methods import is_users_method

_WORST_CLASSES, _INDENT, _WIDTH = 4, 24, 120


def summary(metrics: dict[str, Any], test_name: str, run_dir: Path) -> str:
    timed = metrics.get("seconds_per_step") and "features" not in metrics
    speed = f" at {metrics['images_per_second']:,.0f} images/s" if timed else ""
    rows = [("model", f"{run_dir / 'model'} (step {metrics['selected_step']}, chosen by: {metrics['selected_by']})")]
    if scores := metrics.get(test_name):
        protocol = metrics.get("data", {})
        rows += _scores(scores, "training" if protocol.get("training_accuracy") else test_name)
        if protocol.get("training_accuracy"):
            rows.append(("warning", "Every test image also trained the model, so this says nothing about new images."))
        elif left_out := protocol.get("test_images_left_out"):
            rows.append(("left out", f"{left_out:,} test images, which also trained the model"))
    elif "audit" not in metrics:
        rows.append(("target accuracy", "not measured: data.test is not set"))
    method = ["--method", metrics["method"]] * is_users_method(metrics["method"])
    rows.append(("curves", f"tensorboard --logdir {shlex.quote(str(run_dir))}"))
    rows.append(("next", shlex.join(["conceptshift", "report", str(run_dir), *method, "--out", "report.html"])))
    lines = [f"  {title}".ljust(_INDENT) + text for title, text in rows]
    for title, text in _judgements(metrics) + _of_concepts(metrics.get("concepts", {})):
        lines += textwrap.wrap(
            text,
            _WIDTH,
            initial_indent=f"  {title}".ljust(_INDENT),
            subsequent_indent=" " * _INDENT,
            break_on_hyphens=False,
        )
    return "\n".join([f"Finished {metrics['steps']} steps{speed}.", *lines])


def _scores(scores: dict[str, Any], test_name: str) -> list[tuple[str, str]]:
    by_class = sorted(scores["class_accuracy"].items(), key=lambda pair: pair[1])
    rows = {
        f"{test_name} accuracy": (
            f"{scores['accuracy']:.1%} of {scores['n']:,} images ({scores['mean_class_accuracy']:.1%} per class)"
        ),
        "worst classes": ", ".join(f"{name} {share:.0%}" for name, share in by_class[:_WORST_CLASSES]),
    }
    if "calibration_error" in scores:
        rows["calibration error"] = f"{scores['calibration_error']:.3f}"
    for key, title in (("concept_accuracy", "concept accuracy"), ("concept_f1", "concept F1")):
        if key in scores:
            rows[title] = f"{scores[key]:.1%} (always answering absent: {scores[f'{key}_always_absent']:.1%})"
    if scores.get("fidelity_same_class") is not None and scores.get("fidelity_different_class") is not None:
        rows["fidelity"] = (
            f"{scores['fidelity_same_class']:.2f} within a class, {scores['fidelity_different_class']:.2f} between"
            f" classes (top {scores['fidelity_k']} concepts)"
        )
    return list(rows.items())


def _judgements(metrics: dict[str, Any]) -> list[tuple[str, str]]:
    target, adaptation = metrics.get("unlabelled_target", {}), metrics.get("adaptation", {})
    rows = [("warning", target["warning"])] if target.get("warning") else []
    if never := target.get("never_predicted"):
        mend = "If the target has them and the source has few, try --data.balanced true."
        rows.append(("warning", f"These classes are never predicted on the target: {some_of(never)}. {mend}"))
    if names := adaptation.get("class_names"):
        rows.append(("class names", names["said"].removeprefix("The class names ").removeprefix("are ")))
    if adaptation.get("tuned", {}).get("used"):
        rows.append(("teacher", adaptation["tuned"]["said"]))
    if pixels := adaptation.get("resolution"):
        rows.append(("resolution", f"Pseudo-labels saw both domains at the coarser one's {pixels} pixels."))
    if adaptation.get("surroundings_mislead"):
        rows.append(
            ("warning", "In the target, the middle of the images and their surroundings tell different classes.")
        )
    if "source_accuracy" in adaptation:
        rows.append(
            ("source accuracy", f"{adaptation['source_accuracy']:.1%} per class, by a probe on held-out images")
        )
    if "domains" in adaptation:
        rows.append(("domains", adaptation["domains"]["said"]))
    if verdict := metrics.get("verdict"):
        if verdict["basis"] != "estimate" and adaptation.get("not_adapted_because"):
            rows.append(("adaptation", f"It did not adapt: {adaptation['not_adapted_because']}."))
        said = [f"{verdict['verdict'].capitalize()}.", verdict["summary"], *metrics.get("audit", {}).get("caveats", [])]
        rows += [("verdict", " ".join(said)), ("what to do", verdict["advice"])]
    return rows


def _of_concepts(found: dict[str, Any]) -> list[tuple[str, str]]:
    rows = []
    if reason := found.get("parts", {}).get("reason"):
        rows.append(("concepts", f"They describe whole images, and not parts: {reason}."))
    if shortcuts := found.get("shortcuts"):
        mend = "See their pictures in the report; `conceptshift edit` removes them."
        rows.append(("likely shortcuts", f"These go with a class only in the source: {some_of([*shortcuts])}. {mend}"))
    return rows
