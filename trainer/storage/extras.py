"""Tensors that lie beside a model's weights. The model predicts without them, so they may be left behind."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from trainer.errors import InputError
from trainer.files import written
from trainer.storage.model import Description

MEMORY, FAMILIAR = "source.safetensors", "familiar.safetensors"
FORMAT_VERSION = 1


def write_extra(folder: Path, description: Description, name: str, tensors: Mapping[str, Tensor]) -> None:
    """Call it before the description is saved, which then holds the checksum."""
    content = save({key: value.cpu().contiguous() for key, value in tensors.items()}, {"version": str(FORMAT_VERSION)})
    description.extras = description.extras | {name: hashlib.sha256(content).hexdigest()}
    with written(folder / name) as stream:
        stream.write(content)


def read_extra(folder: Path, description: Description, name: str) -> dict[str, Tensor] | None:
    """None if the model never had it."""
    if name not in description.extras:
        return None
    file = folder / name
    content = file.read_bytes() if file.exists() else b""
    if hashlib.sha256(content).hexdigest() != description.extras[name]:
        raise InputError(
            f"{file} is missing, damaged or another model's. Copy the model folder again, or run its training command "
            "again to restore it."
        )
    return load(content)
