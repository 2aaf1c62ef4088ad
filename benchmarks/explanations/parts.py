"""Are part concepts accurate, shared, stable, and where their maps say? Each figure stands beside a control.

python -m benchmarks.explanations.parts --data-root DATA [--only TEXT ...]

A third of each target is kept out of training, and scored as new images. Class names are not used.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score
from torch import Tensor

import trainer
from benchmarks import RESULTS
from benchmarks.explanations.locate import square, top_fifth
from benchmarks.runs import NO_NAMES
from benchmarks.suite import probes, trained
from benchmarks.suite_tasks import FOLDERS, Draw, unseen
from benchmarks.timing import write_csv
from data_shards import ImageSet, open_images
from trainer.adaptation.dictionary import choose_parts, pool_size, standardised, strengths
from trainer.adaptation.statistics import balancing, fit_probe
from trainer.config import Config
from trainer.data.splits import open_splits
from trainer.explain.concept_maps import Trace
from trainer.explain.predictor import Predictor
from trainer.models.parts import PartModel

TASKS = ("amazon to webcam", "photo to sketch", "barcelona to bccd", "bccd to barcelona", "barcelona to cellavision")
IMAGES_HIDDEN, LEAST_SHARE, RANDOM_DIRECTIONS = 50, 0.1, 512
Row = dict[str, Any]


def run(draw: Draw, folder: Path, settings: Row) -> tuple[Config, Predictor]:
    shutil.rmtree(folder / "run", ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    config = trained(draw, folder, settings)[0]
    return config, trainer.load(config.run_dir, "cpu")


def parts_of(model: Predictor) -> PartModel:
    assert isinstance(model.model, PartModel)
    return model.model


def right(model: Predictor, images: ImageSet) -> float:
    return 100 * float((model.outputs(images).probabilities.argmax(1) == images.labels).mean())


def regions(model: Predictor, images: ImageSet) -> Tensor:
    parts = parts_of(model)
    stored = torch.cat([batch.views["eval"] for batch in model.pass_over(images)])
    return parts.detectors.whitened(parts.backbone.regions(stored).features)


def random_directions(model: Predictor, count: int) -> Tensor:
    width, random = parts_of(model).backbone.region_width, torch.Generator().manual_seed(0)
    return F.normalize(torch.randn(count, width, generator=random), dim=1)


def with_random_concepts(model: Predictor, draw: Draw) -> float:
    """The same choice of five a class, from random directions, and a head fitted to the model's own answers."""
    classes, directions = len(model.class_names), random_directions(model, RANDOM_DIRECTIONS)
    sets = draw.source, draw.target, draw.test
    values = standardised(torch.cat([strengths(regions(model, own), directions)[0] for own in sets]))
    answers = model.outputs(draw.target).probabilities.argmax(1)
    labels = torch.from_numpy(np.concatenate([draw.source.labels, answers])).long()
    taught, new = values.tensor_split([len(labels)])
    weight = choose_parts(taught, labels, classes, pool_size(classes), torch.Generator().manual_seed(0))
    scale, bias = fit_probe(taught @ weight.T, labels, classes, 1.0, balancing(labels))
    return 100 * float(((new @ weight.T @ scale + bias).argmax(1).numpy() == draw.test.labels).mean())


def sharing(model: Predictor) -> Row:
    """A concept serves a class if it has a tenth of that class's weight."""
    weights = parts_of(model).head.weights()
    served = (weights >= LEAST_SHARE * weights.sum(1, keepdim=True)).sum(0)
    return {"concepts": int((served > 0).sum()), "shared": int((served > 1).sum())}


def matched_correlation(one: np.ndarray, other: np.ndarray) -> float:
    correlations = np.corrcoef(one.T, other.T)[: one.shape[1], one.shape[1] :]
    return float(correlations[linear_sum_assignment(correlations, maximize=True)].mean())


def deletion(model: Predictor, images: ImageSet) -> Row:
    """How far the first concept that `locate` shows falls when a fifth of the image has the mean colour."""
    falls = []
    for row in np.argsort(images.content_ids)[:IMAGES_HIDDEN].tolist():
        trace = Trace.of(model.model, pixels := model.pixels(images.image(row)))
        column = trace.deciding_concepts()[0]
        masks = top_fifth(torch.from_numpy(trace.map_of(column))), square(pixels.shape[-1], np.full(2, 0.5))
        after = model.model(torch.where(torch.stack(masks)[:, None], pixels.mean((2, 3), keepdim=True), pixels))
        falls.append(trace.prediction.concepts[0, column] - after.concepts[:, column])
    return dict(zip(("fall_marked", "fall_centre"), torch.stack(falls).mean(0).tolist(), strict=True))


def pointing(model: Predictor, images: ImageSet, masks: Path) -> Row:
    """How often that concept's peak lies in the white cell, and how often the image's centre does."""
    hits = []
    for row in range(len(images)):
        trace = Trace.of(model.model, model.pixels(images.image(row)))
        found, name = trace.map_of(trace.deciding_concepts()[0]), Path(images.name(row))
        (file,) = masks.glob(f"**/{name.parent.name}/{name.stem}.*")
        cell = np.asarray(Image.open(file).convert("L").resize(found.shape, Image.Resampling.NEAREST)) > 64
        hits.append((cell.flat[found.argmax()], cell[len(cell) // 2, len(cell) // 2]))
    return dict(zip(("points_at_cell", "centre_in_cell"), (100 * np.mean(hits, 0)).tolist(), strict=True))


def attributes(model: Predictor, images: ImageSet) -> Row:
    """Each attribute's AUC on half of the images, by the one column that did best on the other half."""
    outputs, first = model.outputs(images), images.content_ids % 2 == 0
    columns = {"parts": outputs.concepts, "classes": outputs.probabilities}
    columns["random"] = strengths(regions(model, images), random_directions(model, outputs.concepts.shape[1]))[
        0
    ].numpy()
    common = [truth for truth in images.concepts.T if 0.05 < truth.mean() < 0.95]

    def area(values: np.ndarray, truth: np.ndarray) -> float:
        best = max((*values.T, *-values.T), key=lambda own: roc_auc_score(truth[first], own[first]))
        return roc_auc_score(truth[~first], best[~first])

    return {f"attributes_by_{name}": np.mean([area(own, truth) for truth in common]) for name, own in columns.items()}


@torch.no_grad()
def measure(task: str, root: Path, runs: Path) -> Row:
    source, target = (open_images(str(root / FOLDERS[name])) for name in task.split(" to "))
    draw, settings = unseen(source, target, np.random.default_rng(0)), NO_NAMES | {"data.root": str(root)}
    config, model = run(draw, runs / "parts", settings | {"adapt.parts": "always"})
    embeddings = run(draw, runs / "embeddings", settings | {"adapt.parts": "never", "network.regions": True})[1]
    row: Row = {"task": task, "cost_in_trial": 100 * model.metrics["concepts"]["parts"]["cost"]}
    for name, own in (("parts", model), ("embeddings", embeddings)):
        row |= {f"{name}_adapted": right(own, draw.target), f"{name}_new": right(own, draw.test)}
    splits = open_splits(config.data, needs_concept_labels=False)
    assert splits.test is not None
    row |= {"random_new": with_random_concepts(model, draw), "probe_new": probes(config, splits, splits.test)["probe"]}
    row |= {"commonest": 100 * float(np.bincount(draw.test.labels).max() / len(draw.test))} | sharing(model)
    again = run(draw, runs / "again", settings | {"adapt.parts": "always", "seed": 1})[1]
    ours, theirs = (own.outputs(draw.test).concepts for own in (model, again))
    control = strengths(regions(model, draw.test), random_directions(model, ours.shape[1]))[0].numpy()
    row |= {"between_seeds": matched_correlation(ours, theirs), "with_random": matched_correlation(ours, control)}
    row |= deletion(model, draw.test)
    if task.endswith("cellavision"):
        row |= pointing(model, target, root / "far/blood_cells/masks")
    if task.endswith("barcelona"):
        table = root / "far/blood_cells/barcelona_concepts.csv"
        row |= attributes(model, open_images(str(root / FOLDERS["barcelona"]), concepts=table))
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="+", default=[""], help="parts of task names; nothing is written")
    parser.add_argument("--runs", type=Path, default=Path("runs/parts"))
    parser.add_argument("--out", type=Path, default=RESULTS / "parts.csv")
    arguments, rows = parser.parse_args(), []
    for task in (task for task in TASKS if any(part in task for part in arguments.only)):
        rows.append(measure(task, arguments.data_root.absolute(), arguments.runs.absolute() / task.replace(" ", "-")))
        print(rows[-1], flush=True)
    if arguments.only == [""]:
        write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
