"""A stored model on its device: its names, its run, and how an image becomes its input."""

import logging
import os
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from data_shards import eval_pixels
from data_shards.loaders.reduced import least_size
from data_shards.loose import open_picture
from data_shards.names import positions_of
from data_shards.sources.in_memory import is_one_image
from trainer.errors import InputError, nearest
from trainer.models.categories import OneValueAColumn, with_one_value_a_column
from trainer.models.classifier import Classifier
from trainer.prediction.answers import Picture
from trainer.prediction.fetching import local_folder
from trainer.storage.model import Description, Verdict
from trainer.storage.opening import open_model
from trainer.storage.run_folder import holds_run, read_metrics

_log = logging.getLogger(__name__)


class OpenedModel:
    def __init__(self, model: Classifier, description: Description, folder: Path, device: torch.device) -> None:
        self.model = with_one_value_a_column(model.to(device), list(description.categories.values()))
        self.description, self.folder, self.device = description, folder, device
        self.view = description.view.at(description.spec.image_size)

    @classmethod
    def open(cls, path: str | os.PathLike[str], device: str | None = None, method: str | None = None) -> Self:
        """`method` is needed for a run of a user's own method, whose code is never imported unasked."""
        return cls(*open_model(local_folder(path), method), _device(device))

    @property
    def run_dir(self) -> Path:
        return self.folder.parent if self.folder.name == "model" else self.folder

    @property
    def has_run(self) -> bool:
        """False for a model folder that was copied out of its run."""
        return holds_run(self.run_dir)

    def __fspath__(self) -> str:
        return str(self.run_dir)

    def __repr__(self) -> str:
        return f"<{self.description.method} model of step {self.description.step}, in {self.run_dir}>"

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        return read_metrics(self.run_dir)

    @property
    def verdict(self) -> Verdict | None:
        """What the run made of its target. A run without one has none."""
        return self.description.verdict

    def warn_if_poor(self) -> None:
        if self.verdict and self.verdict.verdict == "poor":
            _log.warning(
                "This model's verdict on its target was poor. %s %s", self.verdict.summary, self.verdict.advice
            )

    @property
    def categories(self) -> dict[str, dict[str, str]]:
        """For each categorical column, its values and the concepts that stand for them."""
        if not isinstance(self.model, OneValueAColumn):
            return {}
        names = self.model.concept_names
        return {
            column: {names[k].partition("::")[2].strip() or names[k]: names[k] for k in places}
            for column, places in self.description.categories.items()
        }

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.description.spec.class_names

    @property
    def concept_names(self) -> tuple[str, ...]:
        """With the names that the user has given."""
        return tuple(self.description.given_names.get(name, name) for name in self.model.concept_names)

    def concept_column(self, name: str) -> int:
        return position_of(name, self.concept_names, "concept")

    def pixels(self, image: Picture) -> Tensor:
        """The model's input for one image: [1, 3, size, size] in 0..1, on the CPU."""
        return eval_pixels([self.picture(image, least_size([self.view]))], self.view)

    def picture(self, image: Picture, least: tuple[int, int] | None = None) -> Image.Image:
        """In RGB, with the scale and the bands that the model was trained on."""
        if not is_one_image(image):
            raise InputError(f"Give one image, as a path, a PIL image or an array, not {type(image).__name__}.")
        return open_picture(image, self.description.conversion, least)


def position_of(name: str, names: tuple[str, ...], kind: str) -> int:
    if (place := positions_of([name], names)[0]) < 0:
        hint = nearest(name, names) or f" It has {', '.join(names[:12]) or 'none'}{', ...' * (len(names) > 12)}."
        raise InputError(f"The model has no {kind} {name!r}.{hint}")
    return place


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"This machine has no GPU {name!r}. Use --device cpu.")
    return device
