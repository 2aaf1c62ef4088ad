"""Stand-in images of any size and count, and the real training step on them. Speed does not depend on content."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from trainer.data.splits import Splits, open_splits
from trainer.distributed.launch import Launch
from trainer.engine.checkpoints import Checkpoints
from trainer.engine.feed import Feed
from trainer.engine.loop import Loop
from trainer.engine.preparing import make_stepper, prepare_method
from trainer.engine.selection import Selection
from trainer.engine.stepper import Stepper
from trainer.methods.base import Batches
from trainer.methods.building import build_method
from trainer.recipes.loading import load_config


def make_images(folder: Path, classes: int, per_class: int, side: int, concepts: int = 11) -> dict[str, Any]:
    """Writes JPEG crops of scikit-learn's two photos as two domains, and returns the settings that name them."""
    random, photos = np.random.default_rng(0), load_sample_images().images
    for domain in ("source", "target"):
        for label in range(classes):
            (folder / domain / f"c{label}").mkdir(parents=True)
            for number in range(per_class):
                top, left = random.integers(150), random.integers(350)
                crop = Image.fromarray(photos[number % 2][top : top + 270, left : left + 270])
                crop.resize((side, side)).save(folder / domain / f"c{label}" / f"{number}.jpg", quality=90)
    lines = [",".join(["class", *(f"k{k}" for k in range(concepts))])]
    lines += [",".join([f"c{label}", *map(str, random.integers(2, size=concepts))]) for label in range(classes)]
    (folder / "concepts.csv").write_text("\n".join(lines))
    os.environ["CONCEPTSHIFT_DATA_CACHE"] = str(folder / "cache")
    paths = {f"data.{name}": folder / name for name in ("source", "target")}
    table = folder / "concepts.csv" if concepts else "null"
    return paths | {"data.concepts": table, "data.test": "null", "network.pretrained": False}


@dataclass
class Trainer:
    stepper: Stepper
    feed: Feed
    batches: Iterator[Batches]
    index: int = 0

    def step(self) -> None:
        self.stepper.step(next(self.batches), self.feed.step(self.index, self.stepper.method))
        self.index += 1


def make_trainer(recipe: str, settings: dict[str, Any], device: torch.device) -> Trainer:
    stepper, feed, _ = _prepare(recipe, settings, device)
    return Trainer(stepper, feed, feed.batches(0))


def make_loop(recipe: str, settings: dict[str, Any], device: torch.device) -> Loop:
    """The loop of a real run, with its logging. `settings` should name a `run_dir`."""
    stepper, feed, splits = _prepare(recipe, settings, device)
    config = stepper.config
    checkpoints = Checkpoints(Path(config.run_dir, "checkpoints"), config.keep_checkpoints)
    return Loop(config, stepper, feed, Selection(config, stepper, splits, feed), checkpoints, notes={}, step=0)


def _prepare(recipe: str, settings: dict[str, Any], device: torch.device) -> tuple[Stepper, Feed, Splits]:
    if device.type == "cpu":
        os.environ["ACCELERATE_USE_CPU"] = "true"
    config = load_config(["--config", recipe, *(f"--{key}={value}" for key, value in settings.items())])
    launch, splits = Launch.read(config), open_splits(config.data, needs_concept_labels=False)
    method = build_method(config, splits)
    feed = Feed(config, splits, method.streams(), launch, method)
    accelerator = launch.start(config)
    prepare_method(method, feed, accelerator, resumed=None)
    return make_stepper(method, feed, accelerator, resumed=None), feed, splits
