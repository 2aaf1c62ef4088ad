"""Does `adapt` show and flag a shortcut, and does `edit` mend the model? Does a phrase report the image?

python -m benchmarks.explanations.shortcuts --data-root DATA [--only NAME ...]

waterbirds  Waterbirds-2 without a table: the source's birds stand on their usual background, and the target's never.
photos      Photo to sketch. Every dog of the source has a mark in its corner, and so has a third of the target.
cells       The same with the eosinophils of BCCD, to Barcelona.
words       Waterbirds-2 with eight phrases. "has a water background" is scored against the real background.
"""

import argparse
import csv
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from sklearn.metrics import roc_auc_score

import trainer
from benchmarks import RESULTS
from benchmarks.runs import NO_NAMES
from benchmarks.suite import probes
from benchmarks.timing import write_csv
from trainer.data.splits import open_splits
from trainer.explain.predictor import Predictor
from trainer.storage.run_folder import stored_config

PHRASES = (
    *("has a water background", "has a forest background", "has webbed feet", "has a long beak"),
    *("has a short beak", "has long wings", "is perched on a branch", "has colourful feathers"),
)
Row = tuple[Path, str, bool]
"""An image, its class, and whether it shows the shortcut."""


def waterbirds(root: Path, count: int) -> list[list[Row]]:
    folder = root / "waterbirds"
    with (folder / "metadata.csv").open() as stream:
        rows = [row for row in csv.DictReader(stream) if (folder / row["img_filename"]).exists()]
    rows = [rows[place] for place in np.random.default_rng(0).permutation(len(rows))]
    return [
        [
            (folder / row["img_filename"], ("landbird", "waterbird")[int(row["y"])], row["place"] == "1")
            for row in rows
            if (row["split"] == "0") == is_source
        ][:count]
        for is_source in (True, False)
    ]


def marked(source: Path, target: Path, label: str, out: Path) -> list[list[Row]]:
    random, domains = np.random.default_rng(0), []
    for domain in (source, target):
        rows: list[Row] = []
        for file in sorted(domain.glob("*/*")):
            if has_mark := (file.parent.name == label if domain == source else random.random() < 1 / 3):
                image = Image.open(file).convert("RGB")
                ImageDraw.Draw(image).ellipse((4, 4, 52, 52), "red", "yellow", 6)
                (copy := out / domain.name / f"{len(rows)}.png").parent.mkdir(parents=True, exist_ok=True)
                image.save(copy)
            rows.append((copy if has_mark else file, file.parent.name, bool(has_mark)))
        domains.append(rows)
    return domains


def adapted(domains: list[list[Row]], folder: Path, settings: dict[str, Any]) -> tuple[Predictor, np.ndarray]:
    """Also whether each image of the target, in its set's order, shows the shortcut."""
    source, target = folder / "source", folder / "target"
    for own in (source, target, folder / "run", folder / "edited"):
        shutil.rmtree(own, ignore_errors=True)
    for own, rows in zip((source, target), domains, strict=True):
        for number, (file, label, _) in enumerate(rows):
            (own / label).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, own / label / f"{number}{file.suffix}")
    model = trainer.adapt(source, target, run_dir=folder / "run", **settings, **{"data.test": target})
    images = model.image_set(target)
    return model, np.array([domains[1][int(Path(images.name(row)).stem)][2] for row in range(len(images))])


def baselines(model: Predictor) -> dict[str, Any]:
    config = stored_config(model.run_dir)
    assert config is not None
    splits = open_splits(config.data, needs_concept_labels=False)
    assert splits.test is not None
    commonest = 100 * np.bincount(splits.test.labels).max() / len(splits.test)
    found = {"accuracy": 100 * model.metrics["target"]["accuracy"], "commonest": float(commonest)}
    return found | {"probe": probes(config, splits, splits.test)["probe"]}


def mended(domains: list[list[Row]], folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    model, shows = adapted(domains, folder, settings)
    values = model.outputs(model.image_set(folder / "target")).concepts
    areas = dict(zip(model.concept_names, (roc_auc_score(shows, own) for own in values.T), strict=True))
    flagged = [*model.metrics["concepts"]["shortcuts"]]
    row = baselines(model) | {"concepts": len(areas), "flagged": len(flagged)}
    row["auc_of_flagged"] = " ".join(f"{areas[name]:.2f}" for name in flagged)
    row["auc_of_others"] = " ".join(f"{area:.2f}" for name, area in areas.items() if name not in flagged)
    if flagged:
        began = time.process_time()
        edit = trainer.edit(model, flagged, folder / "edited")
        assert edit.accuracy is not None
        row |= {"edited": 100 * edit.accuracy[1], "edit_cpu_seconds": time.process_time() - began}
    return row


def worded(domains: list[list[Row]], folder: Path) -> dict[str, Any]:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "words.txt").write_text("\n".join(PHRASES))
    model, is_water = adapted(domains, folder, {"data.concept_words": folder / "words.txt"})
    values = model.outputs(model.image_set(folder / "target")).concepts
    row = baselines(model) | {"concepts": values.shape[1], "auc_of_phrase": roc_auc_score(is_water, values[:, 0])}
    edit = trainer.edit(model, PHRASES[:2], folder / "edited")
    assert edit.accuracy is not None
    return row | {"edited": 100 * edit.accuracy[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument(
        "--only", nargs="+", choices=["waterbirds", "photos", "cells", "words"], help="nothing is written"
    )
    parser.add_argument("--runs", type=Path, default=Path("runs/shortcuts"))
    parser.add_argument("--out", type=Path, default=RESULTS / "shortcuts.csv")
    arguments = parser.parse_args()
    root, runs, rows = arguments.data_root.absolute(), arguments.runs.absolute(), []
    pacs, cells = root / "pacs", root / "far/blood_cells"
    cases = {
        "waterbirds": lambda: mended(waterbirds(root, 500), runs / "waterbirds", {}),
        "photos": lambda: mended(marked(pacs / "photo", pacs / "sketch", "dog", runs), runs / "photos", NO_NAMES),
        "cells": lambda: mended(marked(cells / "bccd", cells / "barcelona", "eosinophil", runs), runs / "cells", {}),
        "words": lambda: worded(waterbirds(root, 300), runs / "words"),
    }
    for name in arguments.only or cases:
        rows.append({"case": name} | cases[name]())
        print(rows[-1], flush=True)
    if not arguments.only:
        write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
