"""Tensors that lie beside a model's weights. The model predicts without them, so they may be left behind."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from trainer.errors import InputError
from trainer.plumbing.files import written
from trainer.storage.model import Description, save_model

MEMORY, FAMILIAR = "source.safetensors", "familiar.safetensors"
FORMAT_VERSION = 1


def save_with_extras(
    folder: Path, description: Description, weights: Mapping[str, Tensor], extras: Mapping[str, dict[str, Tensor]]
) -> None:
    """The extras come last, so that a model that cannot be written leaves the earlier one with its own."""
    metadata = {"version": str(FORMAT_VERSION)}
    contents = {
        name: save({key: value.cpu().contiguous() for key, value in tensors.items()}, metadata)
        for name, tensors in extras.items()
    }
    description.extras = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    save_model(folder, description, weights)
    for name, content in contents.items():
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
