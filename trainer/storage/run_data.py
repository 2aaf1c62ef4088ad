"""Finds a run's data again for its report, and checks by the fingerprints that it is the same data."""

import contextlib
import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from trainer.config import Data
from trainer.data.splits import Splits, check_paths, open_splits
from trainer.errors import InputError
from trainer.storage.checkpoint_files import newest_notes
from trainer.storage.model import Description
from trainer.storage.run_folder import CONFIG, holds_run

_log = logging.getLogger(__name__)
_MEND = "If the data has moved, give --root, --source, --target, --test or --concepts."


@dataclass(frozen=True)
class RunData:
    splits: Splits
    replaced: Sequence[str]
    """Of "source" and "target": the user gave other images or labels than the model was trained on."""
    source_is_verified: bool
    folder: Path
    """Where the run's relative paths start."""
    settings: Data


class _Protocol(BaseModel):
    fingerprints: dict[str, str] = {}


class _Metrics(BaseModel):
    working_directory: str | None = None
    data: _Protocol = _Protocol()


def open_run_data(run_dir: Path, description: Description, changes: dict[str, str]) -> RunData:
    """`changes` replaces settings of the run's `data` section."""
    is_whole_run = holds_run(run_dir)
    data = _settings(_stored_settings(run_dir, description) if is_whole_run else description.data, changes, run_dir)
    metrics = _metrics(run_dir) if is_whole_run else _Metrics()
    if changes and not is_whole_run:
        data = _without_absent(data, changes)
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
                splits = open_splits(data, False, description.spec, description.conversion)
            except InputError as error:
                problems.append(str(error))
                continue
        found = {name: own for name, own in splits.training_fingerprints().items() if name != "source" or data.source}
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
        return RunData(splits, other, "source" in expected and "source" not in other, folder, data)
    raise InputError(f"{problems[-1]} {_MEND}")


def _stored_settings(run_dir: Path, description: Description) -> dict[str, Any]:
    try:
        return Data.model_validate(yaml.safe_load((run_dir / CONFIG).read_bytes())["data"]).model_dump()
    except (OSError, ValueError, RecursionError, KeyError, TypeError, yaml.YAMLError):
        return newest_notes(run_dir).get("settings", {}).get("data", description.data)


def _without_absent(data: Data, given: Collection[str]) -> Data:
    """Whoever was handed a model has their own images, and seldom those that trained it."""
    for name in [name for name in ("source", "target", "test", "concepts") if name not in given]:
        try:
            check_paths(Data(root=data.root, **{name: getattr(data, name)}))
        except InputError:
            _log.warning("The run's data.%s, %s, is not here, so it is left out.", name, getattr(data, name))
            data = data.model_copy(update={name: None})
    return data if data.source else data.model_copy(update={"source_validation": 0, "source_skew": 1})


def _settings(stored: dict[str, Any], changes: dict[str, str], run_dir: Path) -> Data:
    root = changes.get("root", stored.get("root", Data().root))
    given = {name: _from_here(str(value), "." if name == "root" else root) for name, value in changes.items()}
    # The model itself knows its few-shot images, whatever data the report is given.
    unused = {"shots": 0, "labelled": None, "validation": None, "concept_words": None}
    data = Data.model_validate(stored | given | unused)
    if not (data.source or data.target or data.test):
        raise InputError(f"The model in {run_dir} does not say where its images are. Give --source, --target or both.")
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
