"""The stored model: `model.safetensors` and its description `model.json`, in one folder."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from trainer.config import Network, ViewSection
from trainer.errors import InputError
from trainer.files import atomic, write_json
from trainer.methods import method_class, settings_class
from trainer.models.classifier import Classifier
from trainer.models.spec import ModelSpec

FORMAT_VERSION = 2  # version 1 lacks `pooling` and `whitening`, whose defaults say what it means
WEIGHTS, DESCRIPTION = "model.safetensors", "model.json"


class Description(BaseModel):
    format: Literal["conceptshift-model"] = "conceptshift-model"
    version: int = FORMAT_VERSION
    method: str
    settings: dict[str, Any]
    spec: ModelSpec
    view: ViewSection
    """How an image becomes the model's input, at `spec.image_size`."""
    step: int
    few_shot_images: list[int] = []
    """Content hashes of the target images whose labels trained or chose the model."""
    drop_few_shot_images: bool = True
    """Whether scores leave those out. Published lists score them."""
    stored_features: bool = False
    """Whether the backbone was frozen, and its features read from the store."""
    given_names: dict[str, str] = {}
    """The user's names for discovered concepts, by the model's own names."""


def save_model(folder: Path, description: Description, weights: Mapping[str, Tensor]) -> None:
    with contextlib.suppress(OSError, InputError):
        # Running a finished run again stores the same model, which must not cost the user their names.
        if (earlier := _read_description(folder / DESCRIPTION)).step == description.step:
            description.given_names = earlier.given_names
    with atomic(folder / WEIGHTS) as partial:
        save_file(dict(weights), partial)
    save_description(folder, description)


def save_description(folder: Path, description: Description) -> None:
    write_json(folder / DESCRIPTION, description.model_dump(mode="json"))


def find_model(path: Path) -> Path:
    """The model folder that `path` is, holds or lies in."""
    for folder in (path / "model", path, *([path.parent] if path.name in (WEIGHTS, DESCRIPTION) else [])):
        if (folder / DESCRIPTION).is_file():
            return folder
    if (path / "checkpoints").is_dir():
        raise InputError(f"{path} holds an unfinished run and no model yet. Run its training command again to finish.")
    problem = f"holds no model/{DESCRIPTION}" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Give the folder of a finished run.")


def load_model(folder: Path) -> tuple[Classifier, Description]:
    description = _read_description(folder / DESCRIPTION)
    stored = description.spec
    # The stored weights replace any published ones, so nothing is downloaded.
    kept = stored.network.model_dump(include={"instance_norm", "whitening"})
    network = Network(pretrained=False, pooling=stored.network.stored_pooling, **kept)
    settings = settings_class(description.method).model_validate(description.settings)
    model = method_class(description.method).build_model(dataclasses.replace(stored, network=network), settings)
    try:
        model.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"{folder / WEIGHTS} is missing, damaged or another model's ({cause}). Copy the model folder again."
        ) from error
    return model.eval().requires_grad_(False), description


def read_description(folder: Path) -> Description:
    return _read_description(folder / DESCRIPTION)


def _read_description(file: Path) -> Description:
    try:
        values = json.loads(file.read_bytes())
        if values["version"] > FORMAT_VERSION:
            raise InputError(f"{file} has format version {values['version']}. Upgrade conceptshift to open it.")
        return Description.model_validate(values)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{file} is damaged or not a conceptshift model. Copy the model folder again.") from error
