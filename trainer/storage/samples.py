"""Which images `suggest` picked and which `audit` drew, by their content hashes, so that the two never mix."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from trainer.errors import InputError
from trainer.plumbing.files import write_json

SAMPLES = "samples.json"
FORMAT_VERSION = 1
_Hash = Annotated[int, Field(ge=0, lt=2**64)]


class Draw(BaseModel):
    images: str
    """The name of the set."""
    sheet: str
    """Where it was written."""
    ids: list[_Hash]
    """In the random order of the sheet."""
    left_out: int = 0
    """Images of the set that had been picked or labelled for training, and so could not be drawn."""


class Samples(BaseModel):
    format: Literal["conceptshift-samples"] = "conceptshift-samples"
    version: int = FORMAT_VERSION
    suggested: list[_Hash] = []
    draws: list[Draw] = []


def read_samples(run_dir: Path) -> Samples:
    file = run_dir / SAMPLES
    try:
        values = json.loads(file.read_bytes())
        if (version := values["version"]) <= FORMAT_VERSION:
            return Samples.model_validate(values)
    except FileNotFoundError:
        return Samples()
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is damaged. Restore it, or remove it and never give `audit` an image that `suggest` picked."
        ) from error
    raise InputError(f"{file} has format version {version}. Upgrade conceptshift to open it.")


def write_samples(run_dir: Path, samples: Samples) -> None:
    write_json(run_dir / SAMPLES, samples.model_dump())
