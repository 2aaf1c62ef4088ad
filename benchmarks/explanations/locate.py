"""Do maps by gradient mark what a concept rests on? Hides the marked fifth of each image, and other fifths.

python -m benchmarks.explanations.locate --data-root DATA

`adapt` runs from amazon to webcam on a few images of each class. A third of the target, by its images' hashes, is for
development: `--development` scores that third, and otherwise it is left out.
"""

import argparse
import contextlib
import copy
import io
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import bootstrap, spearmanr
from torch import Tensor, nn

import trainer
from benchmarks import RESULTS
from benchmarks.timing import write_csv
from data_shards import open_images
from trainer.distributed.allocator import keep_freed_memory
from trainer.explain.concept_maps import MARKED_SHARE, Trace
from trainer.models.classifier import Classifier
from trainer.pipeline import train
from trainer.prediction.model import StoredModel
from trainer.recipes.loading import load_config

BACKBONES = ("facebook/dinov2-small", "resnet18")
IMAGES_OF_A_CLASS, CELLS = 8, 16


def few_of_each_class(domain: Path, out: Path) -> Path:
    for folder in sorted(path for path in domain.iterdir() if path.is_dir()):
        files = sorted(folder.rglob("*.jpg"))
        (out / folder.name).mkdir(parents=True, exist_ok=True)
        for file in files[:: max(1, len(files) // IMAGES_OF_A_CLASS)][:IMAGES_OF_A_CLASS]:
            shutil.copyfile(file, out / folder.name / file.name)
    return out


def adapted(backbone: str, source: Path, target: Path, run_dir: Path) -> StoredModel:
    if not (run_dir / "metrics.json").exists():
        settings = {"config": "adapt", "backbone": backbone, "data.source": source, "data.target": target}
        settings |= {
            "adapt.class_names": "never",
            "adapt.parts": "never",
            "threads": torch.get_num_threads(),
            "run_dir": run_dir,
        }
        with contextlib.redirect_stdout(io.StringIO()):
            train(load_config([f"--{key}={value}" for key, value in settings.items()]))
    return trainer.load(run_dir)


def top_fifth(scores: Tensor) -> Tensor:
    mask = torch.zeros(scores.numel(), dtype=torch.bool)
    mask[scores.flatten().topk(round(MARKED_SHARE * len(mask))).indices] = True
    return mask.view(scores.shape)


def square(size: int, place: np.ndarray) -> Tensor:
    """A fifth of the image; `place` is down and across, from 0 to 1."""
    side = round(size * MARKED_SHARE**0.5)
    top, left = (place * (size - side)).round().astype(int)
    return F.pad(torch.ones(side, side, dtype=torch.bool), (left, size - side - left, top, size - side - top))


def fifths(own: np.ndarray, others: np.ndarray, chance: np.random.Generator) -> dict[str, Tensor]:
    size, marked = len(own), top_fifth(torch.from_numpy(own))
    return {
        "marked": marked,
        "random_cells": top_fifth(F.interpolate(torch.from_numpy(chance.random((1, 1, CELLS, CELLS))), size)[0, 0]),
        "random_square": square(size, chance.random(2)),
        "shifted_mask": marked.roll(chance.integers(size, size=2).tolist(), (0, 1)),
        "centre_square": square(size, np.full(2, 0.5)),
        "other_concept": top_fifth(torch.from_numpy(others)),
    }


def randomised(model: Classifier, backbone_too: bool) -> Classifier:
    model = copy.deepcopy(model)
    kept = set() if backbone_too else set(model.first_backbone().modules())
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and module not in kept:
            module.reset_parameters()
    return model


@torch.no_grad()
def measure(predictor: StoredModel, images: list[Tensor]) -> dict[str, Any]:
    """For each image, the concept that `locate` shows first."""
    model, chance = predictor.model, np.random.default_rng(0)
    torch.manual_seed(0)
    scrambled = {"random_weights": randomised(model, True), "random_head": randomised(model, False)}
    falls, correlations, seconds = [], [], 0.0
    for pixels in (image.to(predictor.device) for image in images):
        began = time.process_time()
        trace = Trace.of(model, pixels)
        column = trace.deciding_concepts()[0]
        own = trace.map_of(column)
        seconds += time.process_time() - began
        other = int(chance.choice(np.delete(np.arange(len(predictor.concept_names)), column)))
        masks = fifths(own, trace.map_of(other), chance)
        hidden = torch.stack(list(masks.values()))[:, None].to(pixels.device)
        after = model(torch.where(hidden, pixels.mean((2, 3), keepdim=True), pixels)).concepts[:, column]
        falls.append((trace.prediction.concepts[0, column] - after).cpu().numpy())
        theirs = (Trace.of(network, pixels).map_of(column) for network in scrambled.values())
        correlations.append([spearmanr(own.ravel(), found.ravel()).statistic for found in theirs])
    by_mask = dict(zip(masks, np.array(falls, float).T, strict=True))
    row: dict[str, Any] = {"images": len(images)} | {f"fall_{name}": fall.mean() for name, fall in by_mask.items()}
    for name in list(by_mask)[1:]:
        # The target is twice the fall. A ratio has no interval where the other fall may be 0, but this margin has.
        margin = by_mask["marked"] - 2 * by_mask[name]
        row[f"ratio_to_{name}"] = by_mask["marked"].mean() / by_mask[name].mean()
        row[f"margin_95_low_{name}"] = bootstrap((margin,), np.mean, random_state=0).confidence_interval.low
    for name, values in zip(scrambled, np.array(correlations).T, strict=True):
        row |= {f"rank_correlation_{name}": values.mean(), f"absolute_correlation_{name}": np.abs(values).mean()}
    return row | {"cpu_seconds_an_image": seconds / len(images)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--development", action="store_true", help="for tuning; nothing is written")
    parser.add_argument("--runs", type=Path, default=Path("runs/locate"))
    parser.add_argument("--out", type=Path, default=RESULTS / "locate.csv")
    arguments = parser.parse_args()
    keep_freed_memory()
    source, target = (
        few_of_each_class(arguments.data_root / "office31" / name, arguments.runs / name)
        for name in ("amazon", "webcam")
    )
    images = open_images(str(target))
    scored = np.flatnonzero((images.content_ids % 3 == 0) == arguments.development)[: arguments.images]
    rows = []
    for backbone in arguments.backbones:
        predictor = adapted(backbone, source, target, arguments.runs / Path(backbone).name)
        pixels = [predictor.pixels(images.image(row)) for row in scored.tolist()]
        row = measure(predictor, pixels)
        print(backbone, *(f"  {key} {value:.3g}" for key, value in row.items()), sep="\n", flush=True)
        rows.append({"backbone": backbone} | row)
        if not arguments.development:
            write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
