"""Time and memory of `adapt` on made-up features, with 345 classes and 60,000 or 600,000 target images.

python -m benchmarks.scale.adapt_scale [--out DIR]

Each size is a process of its own, which reads the store, labels the target and trains the head. No image exists.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks import RESULTS
from benchmarks.timing import hardware, write_csv
from data_shards import ImageSet
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.distributed.launch import Launch
from trainer.engine.feed import Feed
from trainer.features.store import FeatureStore, image_keys
from trainer.methods.building import resolve_auto
from trainer.pipeline import build_method, prepare_stepper
from trainer.recipes.loading import load_config

CLASSES, WIDTH, SOURCE, CHUNK = 345, 384, 120_000, 8192


class _NoPixels:
    """Stands for packed shards, of which only the index is read when the features are stored."""

    def __init__(self, first: int, count: int) -> None:
        ids = np.arange(first, first + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self.columns = {"content_id": ids, "size": np.full((count, 2), 224, np.int32)}

    def __len__(self) -> int:
        return len(self.columns["size"])


def made_up(first: int, count: int, classes: int = CLASSES) -> ImageSet:
    packs: Any = (_NoPixels(first, count),)
    names = tuple(map(str, range(classes)))
    return ImageSet(packs, np.arange(count), np.arange(count) % classes, np.empty((count, 0), np.int8), names, (), ())


def settings(folder: Path, source: ImageSet, strategy: str = "auto") -> Config:
    flags = ["--config=adapt", "--data.source=none", f"--backbone={folder / 'backbone'}", "--precision=fp32"]
    return resolve_auto(load_config([*flags, f"--adapt.strategy={strategy}"]), source)


def fill_store(folder: Path, count: int) -> None:
    """Each class has a centre, which the target moves by a shift that all share and by one of its own."""
    config = transformers.Dinov2Config(hidden_size=WIDTH, num_hidden_layers=1, num_attention_heads=6)
    transformers.Dinov2Model(config).save_pretrained(folder / "backbone")
    source, target = made_up(0, SOURCE), made_up(SOURCE, count)
    run = settings(folder, source)
    store = FeatureStore(build_method(run, Splits(source)).model.first_backbone(), run.views.eval.at(224))
    centres = torch.randn(CLASSES, WIDTH)
    for images, means in ((source, centres), (target, 0.6 * centres + torch.randn(WIDTH) + torch.randn_like(centres))):
        for rows in np.array_split(np.arange(len(images)), len(images) // CHUNK):
            store.add(
                image_keys(images)[rows], means[images.labels[rows]] + 2.5 * torch.randn(len(rows), WIDTH), "fp32"
            )


def measure(folder: Path, count: int, strategy: str) -> dict[str, Any]:
    began, target = time.perf_counter(), made_up(SOURCE, count)
    splits = Splits(made_up(0, SOURCE), target.without_labels())
    config = settings(folder, splits.source, strategy)
    launch, method = Launch.read(config), build_method(config, splits)
    feed = Feed(config, splits, method.streams(), launch)
    stepper, facts = prepare_stepper(config, launch, launch.start(config), method, feed, None)
    for index, batches in zip(range(config.steps), feed.batches(0), strict=False):
        stepper.step(batches, feed.step(index, method))
    row = {"target_images": count, "seconds": time.perf_counter() - began}
    row["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    assert feed.features is not None
    with torch.no_grad():
        answers = method.model.eval()(feed.features.of(target.subset(np.arange(10_000)))).logits.argmax(1)
    right = float((answers.numpy() == target.labels[:10_000]).mean())
    return row | {"strategy": facts["adaptation"]["strategy"], "accuracy": right, "hardware": hardware()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"CONCEPTSHIFT_DATA_CACHE": f"{name}/cache", "ACCELERATE_USE_CPU": "true"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            pool.submit(fill_store, Path(name), max(arguments.sizes)).result()
            rows = []
            for strategy in ("auto", "all_classes"):  # the second builds a neighbour graph, and costs most
                own = [pool.submit(measure, Path(name), count, strategy).result() for count in arguments.sizes]
                rows += [row | {"times_the_first": row["seconds"] / own[0]["seconds"]} for row in own]
    write_csv(file := arguments.out / "adapt_scale.csv", rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
