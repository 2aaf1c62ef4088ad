"""The names that a user gives to discovered concepts. They have a file of their own, which training never writes."""

import contextlib
import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainer.errors import InputError
from trainer.plumbing.files import write_json

NAMES, SUGGESTIONS = "names.json", "suggestions.json"
FORMAT_VERSION = 1


class _Names(BaseModel):
    format: Literal["conceptshift-names"] = "conceptshift-names"
    version: int = FORMAT_VERSION
    names: dict[str, str]
    """By the model's own names."""


class Suggestion(BaseModel):
    name: str
    fit: float
    """The AUC with which the phrase finds the concept's images: 0.5 by chance, and 1 always."""


class _Suggestions(BaseModel):
    format: Literal["conceptshift-suggestions"] = "conceptshift-suggestions"
    version: Literal[1] = 1
    weights_sha256: str | None
    suggestions: dict[str, Suggestion]


def read_suggestions(model_folder: Path, weights_sha256: str | None) -> dict[str, Suggestion]:
    """None unless they were made for these weights. They can always be made again, so damage is no error."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        stored = _Suggestions.model_validate_json((model_folder / SUGGESTIONS).read_bytes())
        if stored.weights_sha256 == weights_sha256:
            return stored.suggestions
    return {}


def write_suggestions(model_folder: Path, weights_sha256: str | None, suggestions: dict[str, Suggestion]) -> None:
    stored = _Suggestions(weights_sha256=weights_sha256, suggestions=suggestions)
    write_json(model_folder / SUGGESTIONS, stored.model_dump())


def read_names(model_folder: Path) -> dict[str, str]:
    file = model_folder / NAMES
    try:
        values = json.loads(file.read_bytes())
        version = values["version"]
        if version <= FORMAT_VERSION:
            return _Names.model_validate(values).names
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged. Restore it, or remove it and name the concepts again.") from error
    raise InputError(f"{file} has format version {version}. Upgrade conceptshift to open it.")


def write_names(model_folder: Path, names: dict[str, str]) -> None:
    write_json(model_folder / NAMES, _Names(names=names).model_dump())
