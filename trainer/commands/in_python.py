"""Training from a notebook or a script, which goes on afterwards."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from data_shards import DataError
from data_shards.errors import WorkerDied
from trainer.commands.notices import LOGGERS, Notices, notice_level
from trainer.errors import InputError, TrainingError
from trainer.methods import name_of
from trainer.recipes.checking import flatten
from trainer.recipes.loading import resolve

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor


def train_in_this_process(layers: Sequence[Mapping[str, Any]]) -> "Predictor":
    with _notices_unless_logging_is_set_up():
        config = resolve({key: _plain(value) for layer in layers for key, value in flatten(layer).items()})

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


def _plain(value: Any) -> Any:
    if isinstance(value, type):
        return name_of(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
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
