"""`adapt` on every task, far from web photos and on them, and on their harder variants.

python -m benchmarks.suite [--data-root DATA] [--only TEXT ...] [--variants NAME ...] [--labels] [--set KEY=VALUE ...]

Every run is trained anew, but features and teachers stay in the cache. With --labels, which scores the target's
labels and trains no head, an idea takes seconds a task. Rows of the defaults replace theirs in results/suite.csv.
"""

import argparse
import contextlib
import csv
import io
import itertools
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import trainer
from benchmarks import RESULTS
from benchmarks.runs import PROBE_C
from benchmarks.suite_tasks import FOLDERS, TASKS, VARIANTS, Draw, Task
from benchmarks.timing import write_csv
from data_shards import ImageSet, open_images
from trainer.config import Config
from trainer.data.splits import Splits, open_splits
from trainer.engine.checkpoints import Checkpoints, read_checkpoint
from trainer.features.table import FeaturePass, FeatureTable
from trainer.pipeline import train
from trainer.recipes.loading import resolve

FOLDS = 3
_KEY = ("task", "variant", "class_names", "seed")
Row = dict[str, Any]


def listed(images: ImageSet, root: Path, file: Path, with_labels: bool = True) -> str:
    """As a table of paths, as a user would give a part of a folder."""
    folder = root / FOLDERS[Path(images.title).name]
    rows = sorted((folder / images.name(i), images.class_names[images.labels[i]]) for i in range(len(images)))
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows(row[: 1 + with_labels] for row in [("path", "label"), *rows])
    return str(file)


def trained(draw: Draw, folder: Path, settings: dict[str, Any]) -> tuple[Config, dict[str, Any]]:
    settings, root = draw.settings | settings, Path(settings["data.root"])
    data = {
        "source": listed(draw.source, root, folder / "source.csv"),
        "test": listed(draw.test, root, folder / "test.csv"),
    }
    if len(draw.target):
        data["target"] = listed(draw.target, root, folder / "target.csv", with_labels="data.shots" in settings)
    config = resolve(
        {"config": "adapt", "eval_every": 10**6, "run_dir": str(folder / "run")}
        | settings
        | {f"data.{name}": file for name, file in data.items()}
    )
    with torch.enable_grad(), contextlib.redirect_stdout(io.StringIO()):
        metrics = train(config).metrics
    assert metrics is not None
    return config, metrics


def scores(name: str, answers: np.ndarray, labels: np.ndarray) -> Row:
    with warnings.catch_warnings(action="ignore"):  # an answer may be a class that the target lacks
        by_class = balanced_accuracy_score(labels, answers)
    return {name: 100 * float((answers == labels).mean()), f"{name}_by_class": 100 * float(by_class)}


def probes(config: Config, splits: Splits, test: ImageSet) -> Row:
    """Class-balanced logistic regression on the backbone's own features, of length 1."""
    predictor = trainer.load(config.run_dir, "cpu")
    backbone = predictor.model.first_backbone()
    table = FeatureTable(backbone, predictor.view, splits.sets().values(), FeaturePass(predictor.device))

    def unit(images: ImageSet) -> np.ndarray:
        return F.normalize(table.of(images)[:, : backbone.part_widths[0]], dim=1).numpy()

    def probe(name: str, *sets: ImageSet) -> Row:
        fitted = LogisticRegression(C=PROBE_C, class_weight="balanced", max_iter=500)
        fitted.fit(np.concatenate([*map(unit, sets)]), np.concatenate([images.labels for images in sets]))
        return scores(name, fitted.predict(unit(test)), test.labels)

    if splits.labelled is None:
        return probe("probe", splits.source)
    return probe("probe", splits.source, splits.labelled) | probe("labels_alone", splits.labelled)


def labelling(config: Config, splits: Splits, test: ImageSet) -> Row:
    """The labels that the head learns from, where the scored images have them."""
    assert splits.target is not None
    state = read_checkpoint(Checkpoints(Path(config.run_dir, "checkpoints"), 1).all()[-1]).weights
    found = dict(zip(splits.target.content_ids, state["kind_classes"][state["kinds"]].tolist(), strict=True))
    if not found.keys() >= set(test.content_ids):
        return {}
    return scores("labelling", np.array([found[own] for own in test.content_ids]), test.labels)


def measure(draw: Draw, settings: dict[str, Any], labels_only: bool = False, kept: Path | None = None) -> Row:
    """The run is made in `kept`, in place of any that lies there, or else in a temporary folder."""
    if kept:
        shutil.rmtree(kept / "run", ignore_errors=True)
        kept.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(str(kept)) if kept else tempfile.TemporaryDirectory() as folder:
        config, metrics = trained(draw, Path(folder), settings | ({"steps": 1} if labels_only else {}))
        splits, said = open_splits(config.data, needs_concept_labels=False), metrics["adaptation"]
        test = splits.test
        assert test is not None
        row: Row = {"images": len(test)}
        if not labels_only:
            row |= {"adapt": 100 * metrics["target"]["accuracy"]}
            row |= {"adapt_by_class": 100 * metrics["target"]["mean_class_accuracy"]}
            row |= {"estimate": 100 * (said["estimated_accuracy"] or np.nan)}
        row |= labelling(config, splits, test) | probes(config, splits, test)
    row["commonest"] = 100 * float(np.bincount(test.labels).max() / len(test))
    return row | {"source_by_class": 100 * said["source_accuracy"], "teachers": " ".join(said["teachers"])}


def ceiling(target: ImageSet, settings: dict[str, Any]) -> Row:
    """The same model, trained on the target's own labels, by cross-validation."""
    folds, found = np.argsort(np.lexsort((target.content_ids, target.labels))) % FOLDS, []
    for fold in range(FOLDS):
        with tempfile.TemporaryDirectory() as folder:
            draw = Draw(target.subset(folds != fold), target.subset([]), target.subset(folds == fold))
            own = trained(draw, Path(folder), settings)[1]["target"]
        found.append((own["accuracy"], own["mean_class_accuracy"]))
    return dict(zip(("ceiling", "ceiling_by_class"), (100 * np.mean(found, 0)).tolist(), strict=True))


def keep(row: Row, file: Path) -> None:
    rows = list(csv.DictReader(io.StringIO(file.read_text()))) if file.exists() else []
    rows = [*(old for old in rows if any(old[name] != str(row[name]) for name in _KEY)), row]
    tasks, variants = [task.name for task in TASKS], [*VARIANTS, "ceiling"]
    write_csv(file, sorted(rows, key=lambda own: (variants.index(own["variant"]), tasks.index(own["task"]))))


def line(row: Row) -> str:
    """Each figure as accuracy / mean class accuracy."""
    names = (name for name in ("adapt", "labelling", "probe", "labels_alone", "ceiling") if name in row)
    parts = [f"{name.replace('_', ' ')} {row[name]:.1f} / {row[f'{name}_by_class']:.1f}" for name in names]
    parts += [f"{name} {row[name]:.0f}" for name in ("commonest", "estimate") if name in row]
    return f"{row['task']}{'' if row['tuned_on'] else ' (only scored)'}, {row['variant']}: {', '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--only", nargs="+", default=[""], help="the tasks whose names hold one of these; far; photos")
    parser.add_argument("--variants", nargs="+", choices=[*VARIANTS, "ceiling"], default=[*VARIANTS, "ceiling"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="of the draws and of the runs")
    parser.add_argument("--no-names", action="store_true", help="do without the text model")
    parser.add_argument("--labels", action="store_true", help="score only the labelling; nothing is written")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every run; nothing is written")
    parser.add_argument("--runs", type=Path, help="keep the runs in this folder")
    parser.add_argument("--out", type=Path, default=RESULTS / "suite.csv")
    arguments = parser.parse_args()
    root, changes = arguments.data_root.absolute(), dict(word.split("=", 1) for word in arguments.set)
    names, ceilings = "never" if arguments.no_names else "auto", dict[tuple[str, int], Row]()

    def is_wanted(task: Task) -> bool:
        return any(part in task.name or part == ("far" if task.is_far else "photos") for part in arguments.only)

    for variant, task, seed in itertools.product(arguments.variants, filter(is_wanted, TASKS), arguments.seeds):
        source, target = (open_images(str(root / FOLDERS[name])) for name in task[:2])
        settings = {"seed": seed, "data.split_seed": seed, "adapt.class_names": names, "data.root": str(root)} | changes
        row = {"task": task.name, "variant": variant, "class_names": names, "seed": seed, "tuned_on": task.tuned_on}
        own = "-".join(map(str, (task.source, task.target, variant, names, seed)))
        if variant == "ceiling":
            row |= ceilings.get((task.target, seed)) or ceilings.setdefault(
                (task.target, seed), ceiling(target, settings)
            )
        elif draw := VARIANTS[variant](source, target, np.random.default_rng(seed)):
            row |= measure(draw, settings, arguments.labels, arguments.runs and arguments.runs.absolute() / own)
        else:
            continue
        print(line(row), flush=True)
        if not changes and not arguments.labels:
            keep(row, arguments.out)


if __name__ == "__main__":
    main()
