"""MLflow and Weights & Biases, through Accelerate's trackers. A resumed run goes on under the same name there."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import MLflowTracker, WandBTracker

from trainer.config import Config
from trainer.errors import InputError
from trainer.plumbing.files import write_json
from trainer.recipes.checking import flatten

RECORD, FORMAT_VERSION = "trackers.json", 1
_PROJECT = "conceptshift"
_log = logging.getLogger(__name__)


class Trackers:
    """One that cannot start stops the run. One that fails later costs its curves, and not the run."""

    def __init__(self, config: Config) -> None:
        self._started: dict[str, Any] = {}
        record = Path(config.run_dir, RECORD)
        ids = _read_ids(record) if config.trackers else {}
        for name in config.trackers:
            try:
                self._started[name], ids[name] = _START[name](config, ids.get(name))
            except Exception as error:  # their clients raise errors of many types
                self.finish()
                mend = f"Mend that, or leave it out of --trackers. To start a new run there, remove {record}."
                raise InputError(f"trackers: {name} did not start ({_cause(error)}). {mend}") from error
            write_json(record, {"version": FORMAT_VERSION, "ids": ids})

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, tracker in list(self._started.items()):
            with self._giving_up_on(name):
                if name == "wandb":  # its own counter cannot go back to a checkpoint's step
                    tracker.log({**values, "step": step})
                else:
                    tracker.log({re.sub(r"[^\w/ -]", "_", key): value for key, value in values.items()}, step=step)

    def finish(self, status: str = "FINISHED") -> None:
        """`status` is one of MLflow's."""
        for name in list(self._started):
            _end(name, self._started.pop(name), status)

    @contextlib.contextmanager
    def _giving_up_on(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.warning("%s could not be written to (%s), so its curves end here.", name, _cause(error))
            _end(name, self._started.pop(name), "FAILED")


def _start_mlflow(config: Config, earlier: str | None) -> tuple[Any, str]:
    import mlflow

    tracker = MLflowTracker(_PROJECT, run_id=earlier, run_name=config.run_dir, nested_run=bool(mlflow.active_run()))
    tracker.start()
    logged = tracker.tracker.data.params  # MLflow refuses a new value, as of `steps` when a run goes on
    tracker.store_init_configuration({key: value for key, value in _settings(config).items() if key not in logged})
    return tracker, tracker.tracker.info.run_id


def _start_wandb(config: Config, earlier: str | None) -> tuple[Any, str]:
    import wandb

    own = wandb.setup().settings  # with what the user's WANDB_* variables say
    options = {
        "name": own.run_name or config.run_dir,
        "dir": config.run_dir,
        "id": earlier,
        "resume": earlier and "allow",
    }
    # Their capture of the terminal would break the progress bar.
    tracker = WandBTracker(own.project or _PROJECT, **options, reinit="create_new", settings={"console": "off"})
    tracker.start()
    tracker.tracker.config.update(_settings(config), allow_val_change=True)
    tracker.tracker.define_metric("*", step_metric="step")
    return tracker, tracker.tracker.id


_START = {"mlflow": _start_mlflow, "wandb": _start_wandb}


def _end(name: str, tracker: Any, status: str) -> None:
    try:
        if name == "wandb":
            tracker.tracker.finish(exit_code=int(status == "FAILED"))
        else:
            import mlflow

            mlflow.end_run(status)
    except Exception as error:
        _log.warning("%s's run could not be closed (%s).", name, _cause(error))


def _settings(config: Config) -> dict[str, Any]:
    return flatten(config.as_written())


def _read_ids(record: Path) -> dict[str, str]:
    """Without them the trackers only start new runs, so damage is no error."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (values := json.loads(record.read_bytes()))["version"] == FORMAT_VERSION:
            return dict(values["ids"])
    return {}


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
