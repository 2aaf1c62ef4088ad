"""Finds a run's data again for its report, and checks by the fingerprints that it is the same data."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import BaseModel, ValidationError

from trainer.config import Data
from trainer.errors import InputError
from trainer.splits import Splits, check_paths, open_splits
from trainer.storage.checkpoint_files import newest_notes
from trainer.storage.model import Description
from trainer.storage.run_folder import CONFIG

_log = logging.getLogger(__name__)
_MEND = "If the data has moved, give --root, --source, --target, --test or --concepts."


@dataclass(frozen=True)
class RunData:
    splits: Splits
    replaced: Sequence[str]
    """Of "source" and "target": the user gave other images or labels than the model was trained on."""
    source_is_verified: bool


class _Protocol(BaseModel):
    fingerprints: dict[str, str] = {}


class _Metrics(BaseModel):
    working_directory: str | None = None
    data: _Protocol = _Protocol()


def open_run_data(run_dir: Path, description: Description, changes: dict[str, str]) -> RunData:
    """`changes` replaces settings of the run's `data` section."""
    data, metrics = _settings(run_dir, changes), _metrics(run_dir)
    expected = dict(description.fingerprints or metrics.data.fingerprints)
    if "test" in changes and data.development:
        data.development = 0
        expected.pop("target", None)  # it gets its held-out images back
    chosen = {*changes, *(["source"] if "concepts" in changes else [])}
    # The run's relative paths start where it was trained, or else here if the data was moved with it.
    trained_in = Path(metrics.working_directory or newest_notes(run_dir).get("working_directory", "."))
    problems = []
    for folder in dict.fromkeys(path.resolve() for path in (trained_in, Path()) if os.access(path, os.X_OK)):
        with contextlib.chdir(folder):
            try:
                check_paths(data)
                splits = open_splits(data, needs_concept_labels=False, model=description.spec)
            except InputError as error:
                problems.append(str(error))
                continue
        found = splits.training_fingerprints()
        other = [
            name for name in ("source", "target") if name in found and expected.get(name, found[name]) != found[name]
        ]
        if unasked := [name for name in other if name not in chosen]:
            problems.append(
                f"data.{unasked[0]}: {getattr(data, unasked[0])}, as seen from {folder}, holds other images or labels "
                "than the model was trained on."
            )
            continue
        for name in other:
            _log.warning("The %s images or their labels are not those that the model was trained on.", name)
        return RunData(splits, other, "source" in expected and "source" not in other)
    raise InputError(f"{problems[-1]} {_MEND}")


def _settings(run_dir: Path, changes: dict[str, str]) -> Data:
    file = run_dir / CONFIG
    try:
        stored = Data.model_validate(yaml.safe_load(file.read_bytes())["data"]).model_dump()
    except (OSError, ValueError, RecursionError, KeyError, TypeError, yaml.YAMLError):
        stored = newest_notes(run_dir).get("settings", {}).get("data", {})
    root = changes.get("root", stored.get("root", Data().root))
    given = {name: _from_here(str(value), "." if name == "root" else root) for name, value in changes.items()}
    # The model itself knows its few-shot images, whatever data the report is given.
    data = Data.model_validate(stored | given | {"shots": 0, "labelled": None, "validation": None})
    if not data.source and not stored.get("target"):  # a run that adapted without its source has none
        raise InputError(f"{file} does not say what the model was trained on. Give --source and --target.")
    return data


def _from_here(spec: str, root: str) -> str:
    """A path on this command line starts here, wherever the run's own paths do."""
    for start in (Path(root).expanduser(), Path()):
        if any((start / name).exists() for name in (spec, spec.removesuffix(":unlabelled"))):
            return str((start / spec).absolute())
    return spec


def _metrics(run_dir: Path) -> _Metrics:
    file = run_dir / "metrics.json"
    try:
        return _Metrics.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return _Metrics()
    except ValidationError as error:
        raise InputError(
            f"{file} is damaged. Restore it, or write it again with: conceptshift train --config {run_dir / CONFIG}"
        ) from error
