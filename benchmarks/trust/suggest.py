"""What `suggest` is worth to `adapt`, and how well it finds wrong labels. Run it again to resume.

python -m benchmarks.trust.suggest {labels,doubts} --data-root DATA [--seeds 3]

labels: a twentieth of each target is labelled, as suggested or at random, and goes back through the CSV file.
`unlabelled` figures score the images that neither choice labelled, and `whole` ones every target image.
doubts: a share of a source's labels becomes another class, at random or the class with the nearest centre.
"""

import argparse
import csv
import io
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

import trainer
from benchmarks import RESULTS
from benchmarks.runs import NO_NAMES, PAIRS, PROBE_C, Settings, trained
from benchmarks.timing import write_csv
from data_shards import ImageSet, open_images
from trainer.adaptation.statistics import class_sums
from trainer.explain.doubting import doubtful_labels
from trainer.explain.label_sheet import write_sheet, write_table
from trainer.explain.looking import look_at
from trainer.explain.suggesting import suggest
from trainer.prediction.model import StoredModel

TASKS = ("photo to sketch", "photo to cartoon", "webcam to amazon")
LABELLED_SHARE = 0.05
SOURCES, WRONG_SHARE = ("pacs/photo", "pacs/sketch", "office31/amazon"), 0.05
Row = dict[str, Any]


def model_of(task: str, seed: int, root: Path, runs: Path, more: Settings) -> StoredModel:
    # Class names would leave no room to gain.
    return trainer.load(trained(PAIRS[task] | NO_NAMES | {"data.test": None} | more, seed, root, runs).run_dir)


def filled_sheet(file: Path, images: ImageSet) -> Path:
    """Stands in for the person who labels."""
    if not file.exists():
        write_sheet(file, images, images.class_names, [("", 0.0)] * len(images))
        header, *rows = csv.reader(io.StringIO(file.read_text(encoding="utf-8-sig")))
        names = (images.class_names[label] for label in images.labels)
        write_table(file, header, ([row[0], name, *row[2:]] for row, name in zip(rows, names, strict=True)))
    return file


def labels(root: Path, runs: Path, seed: int) -> Iterator[Row]:
    for task in TASKS:
        folder = runs / f"{task.replace(' ', '-')}-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        first = model_of(task, seed, root, runs, {})
        source, target = (first.aligned(open_images(PAIRS[task][f"data.{n}"], root=root)) for n in ("source", "target"))
        count = round(LABELLED_SHARE * len(target))
        choices = {
            "none": [],
            "random": np.random.RandomState(seed).permutation(len(target))[:count].tolist(),
            "suggested": [one.row for one in suggest(first, target.without_labels(), count)],
        }
        unlabelled = ~np.isin(target.content_ids, target.content_ids[choices["random"] + choices["suggested"]])
        old, new = (look_at(first, images).features.numpy() for images in (source, target))
        for choice, rows in choices.items():
            more = {"data.labelled": filled_sheet(folder / f"{choice}.csv", target.subset(rows))} if rows else {}
            model = model_of(task, seed, root, runs, more)
            probe = LogisticRegression(C=PROBE_C, max_iter=500)
            probe.fit(np.concatenate([old, new[rows]]), np.concatenate([source.labels, target.labels[rows]]))
            answers = {"adapt": model.outputs(target).probabilities.argmax(1), "probe": probe.predict(new)}
            row: Row = {"task": task, "choice": choice, "seed": seed, "labels": len(rows)}
            for name, given in answers.items():
                right = 100.0 * (given == target.labels)
                row |= {f"{name}_unlabelled": float(right[unlabelled].mean()), f"{name}_whole": float(right.mean())}
            yield row


def doubts(root: Path, runs: Path, seed: int) -> Iterator[Row]:
    # Only its frozen backbone is used, so any adapt run serves.
    model = model_of(TASKS[0], 0, root, runs, {})
    for name in SOURCES:
        source, random = open_images(name, root=root), np.random.RandomState(seed)
        classes, true = len(source.class_names), source.labels
        sums = class_sums(look_at(model, source).features, torch.tensor(true), classes)
        centres = F.normalize(sums, dim=1)
        nearest = (centres @ centres.T).fill_diagonal_(-1).argmax(1).numpy()
        wrong = random.permutation(len(source)) < WRONG_SHARE * len(source)
        others = {"random": (true + random.randint(1, classes, len(true))) % classes, "nearest class": nearest[true]}
        clean = len(doubtful_labels(model, source))
        for choice, other in others.items():
            found = [one.row for one in doubtful_labels(model, replace(source, labels=np.where(wrong, other, true)))]
            scores = {"precision": wrong[found].mean(), "recall": wrong[found].sum() / wrong.sum()}
            row = {"task": name, "choice": choice, "seed": seed, "images": len(source), "listed_when_clean": clean}
            yield row | {key: 100 * float(value) for key, value in scores.items()}


def main() -> None:
    studies = {"labels": labels, "doubts": doubts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    rows: list[Row] = []
    for seed in range(arguments.seeds):
        rows += studies[arguments.study](arguments.data_root, arguments.runs.absolute(), seed)
    write_csv(arguments.out / f"suggest_{arguments.study}.csv", rows)
    for task, choice in dict.fromkeys((row["task"], row["choice"]) for row in rows):
        seeds = [row for row in rows if (row["task"], row["choice"]) == (task, choice)]
        means = (f"{key} {statistics.mean(row[key] for row in seeds):.1f}" for key in list(seeds[0])[3:])
        print(f"{task}, {choice}: {', '.join(means)}")


if __name__ == "__main__":
    main()
