"""Guards a run folder: one job at a time, and one experiment for good.

The experiment's settings are recorded in every checkpoint, under its checksum. config.yaml is a copy for people.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from trainer.config import Config, section_name
from trainer.config.run import Distributed
from trainer.errors import InputError
from trainer.methods import is_users_method, settings_class
from trainer.plumbing.files import write_text
from trainer.recipes.checking import build_config, flatten
from trainer.recipes.loading import RUN_HEADER
from trainer.storage.checkpoint_files import checkpoints_in, newest_notes
from trainer.storage.run_lock import RunLock
from trainer.storage.starting_files import starting_checksums

CONFIG = "config.yaml"
_RESULTS = ("checkpoints/step-*", "model/*", "metrics.json")
# These say how or where a run is carried out, not what it computes.
_MAY_CHANGE = (
    "run_dir",
    "steps",
    "precision",
    "loader",
    "workers",
    "compile",
    "graph",
    "threads",
    "trackers",
    "profile",
    "checkpoint_every",
    "keep_checkpoints",
    "log_every",
    "eval_batch_size",
    "data.root",
    "data.test",
    "data.drop_overlap",
    "network.activation_checkpointing",
    *(f"distributed.{name}" for name in Distributed.model_fields),
)
# Data may move. The fingerprints tell whether it is still the same.
_DATA_PATHS: tuple[str, ...] = ("data.source", "data.target", "data.labelled", "data.validation", "data.concepts")
_DATA_PATHS += ("data.concept_words",)
_SETTLED_LATER = ("backbone", "data.image_size", "network.pooling")


@contextlib.contextmanager
def claim(config: Config) -> Iterator[RunLock]:
    """Hold the run folder."""
    folder = Path(config.run_dir)
    if folder.is_file():
        raise InputError(f"run_dir: {folder} is a file. Name a folder.")
    check_same_experiment(config)
    lock = RunLock(folder)
    with lock.held():
        yield lock


def holds_run(folder: Path) -> bool:
    file = folder / CONFIG
    has_settings = file.is_file() and file.read_bytes().startswith(RUN_HEADER.encode())
    return has_settings or bool(checkpoints_in(folder / "checkpoints"))


def stored_config(folder: Path) -> Config | None:
    """The settings of the run that has begun in this folder, if one has."""
    if recorded := newest_notes(folder).get("settings"):
        return build_config(recorded, stored=True)
    # No checkpoint records them: it is from an earlier release, or gone.
    file = folder / CONFIG
    has_results = any(any(folder.glob(pattern)) for pattern in _RESULTS)
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
    if text is None or not text.startswith(RUN_HEADER):
        if has_results or text is not None or any(folder.glob("checkpoints/*")):
            raise InputError(f"{folder} holds files that are not a conceptshift run's. Choose another run_dir.")
        return None
    if not has_results:
        return None
    try:
        stored = build_config(yaml.safe_load(text), stored=True)
    except (yaml.YAMLError, ValueError, RecursionError, AttributeError) as error:
        raise InputError(
            f"{file} is damaged, so the run cannot be recognised. Restore it or change run_dir."
        ) from error
    stored.network.pooling = stored.network.stored_pooling
    return stored


def check_same_experiment(config: Config) -> None:
    folder = Path(config.run_dir)
    if (stored := stored_config(folder)) is None:
        return
    before, now = flatten(stored.as_written()), flatten(config.as_written())
    if "settings" not in newest_notes(folder):
        before |= _settings_in_results(folder)
    section = section_name(config.method)
    if is_users_method(config.method) and is_users_method(stored.method) and section_name(stored.method) == section:
        # The class may have moved, as from a notebook into a file, and gained settings with defaults.
        fields = settings_class(config.method).model_fields
        defaults = {
            name: to_jsonable_python(field.default)
            for name, field in fields.items()
            if not field.is_required() and not field.default_factory
        }
        before = flatten(defaults, f"{section}.") | before | {"method": config.method}
        before = {key: value for key, value in before.items() if key != section or key in now}  # an empty group
    now |= {key: before[key] for key in _SETTLED_LATER if now[key] == "auto"}
    free = _MAY_CHANGE + (("eval_every",) if config.select == "last" else ())
    changes = [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key) and key not in (*_DATA_PATHS, *free)
    ]
    if changes:
        raise InputError(
            f"{folder} holds another experiment: {'; '.join(changes[:3])}. "
            f"Choose another --run_dir, or resume that one with its own settings: --config {folder / CONFIG}, "
            "with any edits undone."
        )
    began_from = newest_notes(folder).get("model", {}).get("starting_checksums", {})
    for setting, checksum in starting_checksums(config).items() if began_from else ():
        if began_from.get(setting, checksum) != checksum:
            raise InputError(
                f"{folder} holds another experiment: the weights that {setting} names, in {now[setting]}, have changed "
                "since it began. Choose another --run_dir, or put the earlier ones back."
            )


def _settings_in_results(folder: Path) -> dict[str, Any]:
    """What the results of a run without a record still tell, should its config.yaml have been edited."""
    known = {}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        known["seed"] = json.loads((folder / "metrics.json").read_bytes())["seed"]
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        model = json.loads((folder / "model" / "model.json").read_bytes())
        known |= {
            "method": model["method"],
            section_name(model["method"]): model["settings"],
            "views.eval": model["view"],
        }
        known |= {"backbone": model["spec"]["backbone"], "data.image_size": model["spec"]["image_size"]}
    return flatten(known)


def read_metrics(folder: Path) -> dict[str, Any]:
    file = folder / "metrics.json"
    try:
        return TypeAdapter(dict[str, Any]).validate_json(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} has no metrics.json. Give the folder of a finished run.") from None
    except ValidationError as error:
        raise InputError(
            f"{file} is damaged. Restore it, or write it again with: conceptshift train --config {folder / CONFIG}"
        ) from error


def write_config(config: Config) -> None:
    write_text(Path(config.run_dir, CONFIG), RUN_HEADER + yaml.safe_dump(config.as_written(), sort_keys=False))
