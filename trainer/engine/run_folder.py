"""Guards a run folder: one job at a time, and one experiment for good."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from trainer.config import Config
from trainer.errors import InputError
from trainer.files import write_text
from trainer.recipes import build_config, flatten

CONFIG = "config.yaml"
_HEADER = "# The resolved settings of a conceptshift run.\n"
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
    "profile",
    "checkpoint_every",
    "keep_checkpoints",
    "log_every",
    "eval_batch_size",
    "data.root",
    "data.test",
    "network.activation_checkpointing",
    "distributed.",
)


@contextlib.contextmanager
def claim(config: Config) -> Iterator[None]:
    """Hold the run folder. The system drops the lock when the process dies, however it dies."""
    folder = Path(config.run_dir)
    if folder.is_file():
        raise InputError(f"run_dir: {folder} is a file. Name a folder.")
    check_same_experiment(config)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=3)  # a job that was just killed may take a moment to let go
    except Timeout:
        raise InputError(f"Another job is running in {folder}. Stop it, or choose another run_dir.") from None
    try:
        yield
    finally:
        lock.release()


def stored_config(folder: Path) -> Config | None:
    """The settings of the run that has begun in this folder, if one has."""
    file = folder / CONFIG
    has_results = any(any(folder.glob(pattern)) for pattern in _RESULTS)
    text = file.read_text(encoding="utf-8", errors="replace") if file.is_file() else None
    if text is None or not text.startswith(_HEADER):
        if has_results or text is not None or any(folder.glob("checkpoints/*")):
            raise InputError(f"{folder} holds files that are not a conceptshift run's. Choose another run_dir.")
        return None
    if not has_results:
        return None
    try:
        stored = build_config(yaml.safe_load(text))
    except (yaml.YAMLError, InputError, AttributeError) as error:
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
    free = _MAY_CHANGE + (("eval_every",) if config.select == "last" else ())
    changes = [
        f"{key} was {before.get(key)} and is now {now.get(key)}"
        for key in before | now
        if before.get(key) != now.get(key) and now.get(key) != "auto" and not key.startswith(free)
    ]
    if changes:
        raise InputError(
            f"{folder} holds another experiment: {'; '.join(changes[:3])}. "
            f"Choose another --run_dir, or resume that one with --config {folder / CONFIG}."
        )


def write_config(config: Config) -> None:
    write_text(Path(config.run_dir, CONFIG), _HEADER + yaml.safe_dump(config.as_written(), sort_keys=False))
