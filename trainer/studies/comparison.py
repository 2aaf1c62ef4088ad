"""Finished runs side by side: the settings in which they differ, and their results."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from trainer.config import section_name
from trainer.errors import InputError
from trainer.recipes.checking import flatten
from trainer.storage.run_folder import read_metrics, stored_config

_SHARES = ("accuracy", "mean_class_accuracy", "concept_accuracy", "concept_f1")
_RESULTS = {
    **{f"{images}.{share}": "{:.1%}" for images in ("target", "development", "validation") for share in _SHARES},
    "source_validation.accuracy": "{:.1%}",
    "target.n": "{:,}",
    "target.calibration_error": "{:.3f}",
    "adaptation.teachers": "{}",
    "verdict.verdict": "{}",
    "adaptation.estimated_accuracy": "{:.1%}",
    "selected_step": "{:,}",
    "images_per_second": "{:,.0f}",
    "device": "{}",
    "world_size": "{}",
}


def comparison(folders: Sequence[Path]) -> str:
    metrics = [flatten(read_metrics(folder)) for folder in folders]
    settings = list(map(_settings, folders))
    sections = {section_name(run["method"]) for run in settings}
    rows, section = [], sections.pop() if len(sections) == 1 else "METHOD"
    for key in dict.fromkeys(key for run in settings for key in run):
        values = [run.get(key, "-") for run in settings]
        # Where the methods differ, a setting that only one of them has is no further difference.
        if key != "run_dir" and len({str(run[key]) for run in settings if key in run}) > 1:
            rows.append([key.replace("options.", f"{section}."), *map(_shown, values)])
    parts = [["Settings that differ" if rows else "The settings are the same"], *rows, [""], ["Results"]]
    for key, form in _RESULTS.items():
        if any(run.get(key) for run in metrics):
            parts.append([key, *("-" if run.get(key) is None else form.format(_joined(run[key])) for run in metrics)])
    table = tabulate(parts, ["", *map(str, folders)], disable_numparse=True)
    if len({run.get("data.fingerprints.test") for run in metrics} - {None}) > 1:
        table += "\n\nThese runs were not all scored on the same images."
    return table


def _joined(value: Any) -> Any:
    return ", ".join(map(str, value)) if isinstance(value, list) else value


def _settings(folder: Path) -> dict[str, Any]:
    if (config := stored_config(folder)) is None:
        raise InputError(f"{folder} holds no run. Give the folder of a finished run.")
    values = config.model_dump(mode="json")
    values["views"]["target"] = values["views"]["target"] or values["views"]["train"]
    return flatten(values)


def _shown(value: Any) -> str:
    text = "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    return textwrap.fill(text, 44)
