"""Unknown classes, adapting without the source, and rare classes. Run it again to resume.

python -m benchmarks.trust.hard_cases unknown|source_free|rare --data-root DATA [--seeds 3]
"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import trainer
from benchmarks import RESULTS
from benchmarks.runs import NO_NAMES, PAIRS, Settings, pair, trained
from benchmarks.timing import write_csv
from data_shards import ImageSet, open_images
from trainer.prediction.model import StoredModel

Rows = Iterator[dict[str, Any]]
ORDERS_OF_DOMAINS = [
    ("pacs/photo", "pacs/cartoon", "pacs/sketch"),
    ("pacs/photo", "pacs/sketch", "pacs/cartoon"),
    ("office31/amazon", "office31/amazon", "office31/webcam"),
    ("office31/webcam", "office31/webcam", "office31/amazon"),
]


def model_of(settings: Settings, seed: int, arguments: argparse.Namespace) -> StoredModel:
    return trainer.load(trained(settings, seed, arguments.data_root, arguments.runs).run_dir, "cpu")


def listed(images: ImageSet, folder: Path, file: Path) -> str:
    rows = sorted(
        (folder.absolute() / images.name(i), images.class_names[images.labels[i]]) for i in range(len(images))
    )
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([("path", "label"), *rows])
    return str(file)


@torch.no_grad()
def strangeness(model: StoredModel, images: ImageSet) -> np.ndarray:
    """[N, 2]: `unfamiliar`, and one less the confidence."""
    parts = []
    for batch in model.pass_over(images.without_labels()):
        prediction, scores = model.predict_with_unfamiliar(batch.views["eval"])
        parts.append(np.column_stack([scores, 1 - prediction.logits.softmax(1).amax(1).numpy()]))
    return np.concatenate(parts)


def unknown(seed: int, arguments: argparse.Namespace) -> Rows:
    """A quarter of the classes leave the source. The target is without them, or is a fifth of them.

    The AUCs are on a third of the target's images, which no run has seen.
    """
    root = arguments.data_root
    for task, settings in PAIRS.items():
        source, target = (open_images(settings[f"data.{name}"], root=root) for name in ("source", "target"))
        other = open_images("pacs/photo" if "office" in settings["data.source"] else "office31/webcam", root=root)
        count = len(source.class_names)
        kept = np.random.RandomState(100 + seed).permutation(count)[: round(0.75 * count)]
        known, unseen = np.isin(target.labels, kept), target.content_ids % 3 == 0
        strangers = np.flatnonzero(~known & ~unseen)[: (known & ~unseen).sum() // 4]
        stem = arguments.runs / f"{task}-{seed}".replace(" ", "_")
        folder = root / settings["data.target"]
        labelled = listed(
            source.subset(np.isin(source.labels, kept)), root / settings["data.source"], Path(f"{stem}-source.csv")
        )
        clean = listed(target.subset(known & ~unseen), folder, Path(f"{stem}-clean.csv"))
        mixed = listed(
            target.subset(np.union1d(np.flatnonzero(known & ~unseen), strangers)), folder, Path(f"{stem}-mixed.csv")
        )
        for names in ("auto", "never"):
            row: dict[str, Any] = {"task": task, "class_names": names, "seed": seed}
            for name, images in (("clean", clean), ("mixed", mixed)):
                data = pair(labelled, f"{images}:unlabelled") | {"data.test": clean, "adapt.class_names": names}
                model = model_of(data, seed, arguments)
                row[f"accuracy_{name}"] = 100 * model.metrics["target"]["accuracy"]
                usual = strangeness(model, target.subset(known & unseen))
                for kind, strange in (("classes", target.subset(~known & unseen)), ("data_set", other)):
                    scores = np.concatenate([usual, strangeness(model, strange)])
                    is_strange = np.arange(len(scores)) >= len(usual)
                    row[f"auc_{kind}_{name}"] = roc_auc_score(is_strange, scores[:, 0])
                    row[f"auc_{kind}_{name}_by_confidence"] = roc_auc_score(is_strange, scores[:, 1])
            yield row


def source_free(seed: int, arguments: argparse.Namespace) -> Rows:
    """A model of one target goes on to another. Office-31 has two domains here, so its first target is its source."""
    for source, first, then in ORDERS_OF_DOMAINS:
        for names in ({}, NO_NAMES) if "pacs" in source else (NO_NAMES,):
            earlier = model_of(pair(source, first) | names, seed, arguments)
            again = {key: value for key, value in pair(source, then).items() if key != "data.source"}
            models = {
                "without_source": model_of(again | names | {"init": earlier.run_dir}, seed, arguments),
                "with_source": model_of(pair(source, then) | names, seed, arguments),
            }
            row = {"source": source, "first": first, "then": then, "class_names": not names, "seed": seed}
            row["not_adapted_again"] = 100 * earlier.evaluate(open_images(then, root=arguments.data_root))["accuracy"]
            yield row | {name: 100 * model.metrics["target"]["accuracy"] for name, model in models.items()}


def rare(seed: int, arguments: argparse.Namespace) -> Rows:
    """The source is thinned until its first class is fifty times its last."""
    tasks = {f"adapt, {task}": PAIRS[task] | NO_NAMES for task in ("amazon to webcam", "photo to cartoon")}
    tasks["unified, mnist to usps"] = {"method": "unified", "task": "mnist_usps_cpu", "steps": 200}
    for task, settings in tasks.items():
        for balanced in (False, True):
            metrics = model_of(settings | {"data.source_skew": 50, "data.balanced": balanced}, seed, arguments).metrics
            by_class = list(metrics["target"]["class_accuracy"].values())
            yield {
                "task": task,
                "balanced": balanced,
                "seed": seed,
                "mean_class_accuracy": 100 * float(np.mean(by_class)),
                "rarest_third": 100 * float(np.mean(by_class[-(len(by_class) // 3) :])),
                "never_predicted": len(metrics["unlabelled_target"]["never_predicted"]),
            }


def main() -> None:
    studies = {study.__name__: study for study in (unknown, source_free, rare)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, rows = parser.parse_args(), []
    for seed in range(arguments.seeds):
        for row in studies[arguments.study](seed, arguments):
            print(row, flush=True)
            rows.append(row)
    write_csv(arguments.out / f"trust_{arguments.study}.csv", rows)


if __name__ == "__main__":
    main()
