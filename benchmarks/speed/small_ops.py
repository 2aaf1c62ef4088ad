"""Counts the ops of a step that are not the backbone's; it needs no GPU.

python -m benchmarks.speed.small_ops [--out DIR]

The backbone is replaced by a mean and one product. Ops that only allocate or view memory are not counted.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks import RESULTS
from benchmarks.speed.launches import working_calls
from benchmarks.speed.workload import make_images, make_trainer
from benchmarks.timing import CPU, write_csv
from trainer.models.backbones import Backbone

RECIPES = {
    "concept_uda": "concept_uda/waterbirds_200",
    "rce": "common/paper2_photos",
    "unified": "common/unified_resnet34",
    "adapt": "adapt",
}


def count(method: str, folder: Path) -> dict[str, Any]:
    settings = make_images(folder, classes=4, per_class=12, side=48, concepts=11)
    settings |= {"backbone": "test_resnet", "data.image_size": 40, "loader": "memory", "select": "last", "patience": 0}
    settings |= {"adapt.class_names": "never"} if method == "adapt" else {}
    trainer = make_trainer(RECIPES[method], settings | {"batch_size": 8}, CPU)
    stepper = trainer.stepper
    for backbone in (module for module in stepper.method.modules() if isinstance(module, Backbone)):
        weight = torch.randn(3, backbone.width, requires_grad=True)
        backbone.features = lambda pixels, weight=weight: pixels.mean((2, 3)) @ weight  # type: ignore[method-assign, misc]
    with contextlib.closing(trainer.batches):  # type: ignore[type-var]
        for _ in range(3):
            trainer.step()
        batches, step = next(trainer.batches), trainer.feed.step(3, stepper.method)
        calls = working_calls(lambda: stepper.step(batches, step))
    return {"method": method, "step_ops": len(calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, rows = parser.parse_args(), []
    for method in arguments.methods:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(count(method, Path(folder)))
    write_csv(file := arguments.out / "small_ops.csv", rows)
    print(file.read_text())


if __name__ == "__main__":
    main()
