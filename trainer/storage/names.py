"""The names that a user gives to discovered concepts. They have a file of their own, which training never writes."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from trainer.errors import InputError
from trainer.files import write_json

NAMES = "names.json"
FORMAT_VERSION = 1


class _Names(BaseModel):
    format: Literal["conceptshift-names"] = "conceptshift-names"
    version: int = FORMAT_VERSION
    names: dict[str, str]
    """By the model's own names."""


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
