"""Time and memory of labelling a large target, on one rank and on two, with a text model as a teacher.

python -m benchmarks.scale.adapt_scale [--sizes 60000 600000] [--out DIR]

The features are made up as they are asked for, as a large feature store reads them. No image exists.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import Tensor

from benchmarks import RESULTS
from benchmarks.timing import hardware, write_csv
from data_shards import ImageSet
from trainer.adaptation.labelled import read_labelled
from trainer.adaptation.labelling import Hints
from trainer.adaptation.space import Space
from trainer.adaptation.target_labels import TargetLabels, label_target

CLASSES, WIDTH, TEXT_WIDTH, SOURCE = 345, 384, 768, 120_000
_NOISES = 4099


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


class World:
    """Each class has a centre, which the target moves by a shift that all share and by one of its own."""

    def __init__(self, source: int, target: int, classes: int = CLASSES, widths: tuple[int, int] = (WIDTH, TEXT_WIDTH)):
        self.source, self.target = made_up(0, source, classes), made_up(source, target, classes)
        self.spread = widths[0] ** 0.5 / 11
        torch.manual_seed(0)
        centres, self.prompts = (torch.randn(classes, width) for width in widths)
        self.centres = centres, 0.6 * centres + torch.randn(widths[0]) + torch.randn_like(centres)
        self.noises = [torch.randn(2, _NOISES, width) for width in widths]

    def _around(self, centres: Tensor, noises: Tensor, images: ImageSet, spread: float) -> Tensor:
        first, second = np.divmod(images.content_ids % np.uint64(_NOISES**2), _NOISES)
        return (noises[0, first.astype(int)] + noises[1, second.astype(int)]) * spread + centres[
            images.pack_rows % len(centres)
        ]

    def features(self, images: ImageSet) -> Tensor:
        return self._around(self.centres[images.packs == self.target.packs], self.noises[0], images, self.spread)

    def names(self, images: ImageSet) -> Hints:
        features = self._around(self.prompts, self.noises[1], images, 2.5 * self.spread)
        return Hints((features @ self.prompts.T * (10 / features.shape[1])).softmax(1), features, 2.5)

    def labelled(self) -> TargetLabels:
        labelled = read_labelled({"source": self.source}, self.features, [self.centres[0].shape[1]])
        space = Space(labelled.source, labelled.source_kinds, labelled.widths)
        found = label_target(labelled, space, self.target.without_labels(), self.features, [self.names])
        return found._replace(kinds=torch.from_numpy(labelled.kinds.classes)[found.kinds])


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _rank(own: int, ranks: int, count: int, folder: str) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=own, world_size=ranks)
    imports, began, world = _peak_bytes(), time.perf_counter(), World(SOURCE, count)
    kinds = world.labelled().kinds
    row = {"seconds": time.perf_counter() - began, "peak_gb_over_imports": (_peak_bytes() - imports) / 1e9}
    torch.save((row | {"accuracy": float((kinds.numpy() == world.target.labels).mean())}, kinds), f"{folder}/{own}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[60_000, 600_000])
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, rows = parser.parse_args(), []
    for count in arguments.sizes:
        alone = None
        for ranks in (1, 2):
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(_rank, (ranks, count, folder), ranks)
                results = [torch.load(f"{folder}/{own}") for own in range(ranks)]
            row, kinds = max(results, key=lambda result: result[0]["peak_gb_over_imports"])
            alone = kinds if alone is None else alone
            same = float((kinds == alone).double().mean())
            rows.append({"target_images": count, "ranks": ranks, **row, "as_one_rank": same, "hardware": hardware()})
            write_csv(file := arguments.out / "adapt_scale.csv", rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
