"""Training from a notebook or a script, which goes on afterwards."""

import contextlib
import importlib.util
import logging
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from data_shards import DataError
from data_shards.errors import WorkerDied
from data_shards.file_search import is_image_name
from trainer.commands.notices import LOGGERS, Notices, notice_level
from trainer.config import Config
from trainer.errors import InputError, TrainingError, import_extra
from trainer.methods import name_of
from trainer.recipes.checking import flatten
from trainer.recipes.loading import resolve

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor

IMAGE_SETTINGS = tuple(f"data.{name}" for name in ("source", "target", "labelled", "validation", "test"))


def train_in_this_process(layers: Sequence[Mapping[str, Any]]) -> "Predictor":
    with _notices_unless_logging_is_set_up():
        settings = {key: value for layer in layers for key, value in flatten(layer).items()}
        config = resolve({key: plain(_packed_if_held(key, value)) for key, value in settings.items()})
        check_trackers(config)

        import torch

        from trainer.distributed.devices import choose_device
        from trainer.explain.predictor import Predictor
        from trainer.pipeline import train

        threads = torch.get_num_threads()
        try:
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                outcome = train(config)
        except DataError as error:
            raise InputError(str(error)) from error
        except WorkerDied as error:
            raise TrainingError(str(error)) from error
        finally:
            torch.set_num_threads(threads)
        if outcome.exit_status == 128 + signal.SIGINT:
            raise KeyboardInterrupt
        if outcome.stopped:
            raise TrainingError(f"The run was asked to stop. The same call goes on from {config.run_dir}'s checkpoint.")
        with torch.random.fork_rng(devices=[]):
            return Predictor.open(config.run_dir, str(choose_device()), config.method)


def check_trackers(config: Config) -> None:
    """They start only once the data is ready, which may take long."""
    for name in config.trackers:
        if not importlib.util.find_spec(name):
            import_extra(name, name)


def _packed_if_held(key: str, value: Any) -> Any:
    """Images that the program holds go to the cache, where the run finds them again."""
    parts = value if isinstance(value, list | tuple) else [value]
    names_sets = all(isinstance(part, str | os.PathLike) and not is_image_name(os.fspath(part)) for part in parts)
    if key not in IMAGE_SETTINGS or names_sets or isinstance(value, str | os.PathLike | int | float | None):
        return value
    from data_shards.holding import pack_held

    try:
        return pack_held(value)
    except DataError as error:
        raise InputError(f"{key}: {error}") from error


def plain(value: Any) -> Any:
    if hasattr(value, "item") and getattr(value, "ndim", None) == 0:  # NumPy's numbers, as a grid search gives them
        return value.item()
    if isinstance(value, type):
        return name_of(value)
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@contextlib.contextmanager
def _notices_unless_logging_is_set_up() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        for logger in map(logging.getLogger, LOGGERS):
            if not logger.hasHandlers():
                restore.callback(logger.setLevel, logger.level)
                restore.callback(logger.removeHandler, handler := Notices())
                logger.setLevel(logger.level or notice_level())
                logger.addHandler(handler)
        yield
