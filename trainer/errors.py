"""Failures that the command line reports in a few lines, without a traceback."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in the settings or files that the user gave. Exit status 2."""


class TrainingError(RuntimeError):
    """A run cannot go on, for a known reason. Exit status 1."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest of `choices`, or nothing."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'This needs the {extra} extra ({error}). In the conceptshift checkout, run: pip install ".[{extra}]"'
        ) from error
