"""The estimate of a target's accuracy against the truth, and the calibration that follows from it.

python -m benchmarks.trust.verdict --data-root DATA

Each run is estimated by a fit that has seen no run between its two domains, in either direction. The fit to all of
them is printed, for `trainer.trust.verdict.Fit`. Run it again to resume.
"""

import argparse
import itertools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.optimize import minimize
from scipy.special import softmax

import trainer
from benchmarks import FOLDER, RESULTS
from benchmarks.adapt import NO_NAMES, PAIRS, Settings, pair, trained
from benchmarks.explanations.words import as_list
from benchmarks.timing import write_csv
from data_shards import open_images
from trainer.data.splits import open_splits
from trainer.trust.calibration import calibration_error, temperature_for
from trainer.trust.signs import Signs
from trainer.trust.verdict import Fit, accuracy_range

Row = dict[str, Any]
WEAK = {"backbone": "resnet18", "data.image_size": 112}
PIXELS = {
    ("unified", "mnist_usps_cpu"): 400,
    ("unified", "mnist_mnistm_cpu"): 600,
    ("unified", "svhn_mnist_cpu"): 600,
    ("unified", "usps_svhn_cpu"): 300,
    ("unified", "photo_sketch_cpu"): 80,
    ("source_target", "photo_cartoon_cpu"): 80,
    ("source_target", "mnist_mnistm"): 300,
    ("source_target", "svhn_mnist"): 400,
    ("source_target", "usps_mnist"): 300,
    ("dann", "mnist_mnistm"): 300,
}


def cases(root: Path, runs: Path) -> dict[tuple[str, str], Settings]:
    """By kind of run and task."""
    photos = PAIRS | {
        f"{source} to {target}": pair(f"pacs/{source}", f"pacs/{target}")
        for source, target in itertools.permutations(("photo", "sketch", "cartoon"), 2)
    }
    bare = as_list(open_images("waterbirds:source", root=root), runs / "waterbirds_2_source.csv", root)
    photos["Waterbirds-200"] = pair("waterbirds:source200", "waterbirds:target200")
    photos["Waterbirds-2"] = pair("waterbirds:source", "waterbirds:target")
    photos["Waterbirds-2 without concepts"] = pair(str(bare), "waterbirds:target")
    found = {("adapt, no class names", task): settings | NO_NAMES for task, settings in photos.items()}
    for task in (*PAIRS, "Waterbirds-2 without concepts"):
        found["adapt, defaults", task] = photos[task]
    for task in (*PAIRS, "cartoon to photo", "Waterbirds-2 without concepts"):
        found["adapt, ResNet-18 at 112 px", task] = photos[task] | NO_NAMES | WEAK
    for task in PAIRS:
        found["adapt, skewed target", task] = photos[task] | NO_NAMES | {"data.skew": 10}
    for (method, task), steps in PIXELS.items():
        settings: Settings = {"method": method, "task": task, "steps": steps}
        if "photo" in task:
            settings |= {"data.shots": 0, "select": "last", "patience": 0}
        elif method != "unified":
            settings |= {"config": "comparison", "data.shots": 0}
        found["trained backbone", f"{' to '.join(task.split('_')[:2])}, {method}"] = settings
    return {key: settings | {"data.root": root, "seed": 0, "data.split_seed": 0} for key, settings in found.items()}


def row_of(kind: str, task: str, settings: Settings, runs: Path) -> Row:
    config = trained(settings, runs)
    model, test = trainer.load(config.run_dir, "cpu"), open_splits(config.data, needs_concept_labels=False).test
    assert test is not None
    metrics, test = model.metrics, test.subset(np.arange(min(len(test), 3000)))
    scores, said = metrics["target"], metrics["adaptation"]
    logits = np.log(model.outputs(test).probabilities.clip(1e-38)) * model.description.temperature
    domains = "Waterbirds" if "Waterbirds" in task else " and ".join(sorted(task.partition(",")[0].split(" to ")))
    row = {"kind": kind, "task": task, "domains": domains, "accuracy": scores["accuracy"], **said["signs"]}
    row |= {"images": metrics["data"]["images"]["target"], "logits": logits, "labels": test.labels}
    return row


def estimate(fit: Fit, row: Row) -> float:
    return fit.accuracy(Signs(row["neighbours"], row["second_opinions"]), row["kind"] != "trained backbone")


def fitted(rows: list[Row]) -> Fit:
    def error(powers: np.ndarray) -> float:
        return statistics.mean(abs(estimate(Fit(*powers), row) - row["accuracy"]) for row in rows)

    return Fit(*minimize(error, [0.5, 0.5, 1.0], method="Nelder-Mead", bounds=[(0, 5)] * 3).x.tolist())


def draw(rows: list[Row], file: Path) -> None:
    figure = Figure((6.4, 5.2), layout="constrained")
    axes = figure.subplots()
    axes.fill_between([0, 1], [-0.05, 0.95], [0.05, 1.05], color="0.92", label="within 5 points")
    for kind, marker in zip(dict.fromkeys(row["kind"] for row in rows), "osv^DX", strict=False):
        truth, estimates = ([row[key] for row in rows if row["kind"] == kind] for key in ("accuracy", "estimate"))
        axes.scatter(truth, estimates, s=32, marker=marker, alpha=0.8, label=kind)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="True accuracy", ylabel="Estimate, without target labels")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="upper left")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/adapt-studies"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=FOLDER.parent / "docs/images/verdict.png")
    arguments = parser.parse_args()
    rows = [row_of(*key, own, arguments.runs) for key, own in cases(arguments.data_root, arguments.runs).items()]
    for row in rows:
        row["estimate"] = estimate(fitted([other for other in rows if other["domains"] != row["domains"]]), row)
        low, high = accuracy_range(row["estimate"], row["kind"] != "trained backbone", min(row["images"], 2000))
        row["in_range"] = low <= row["accuracy"] <= high
        logits, labels = row.pop("logits"), row.pop("labels")
        for name, divisor in (("", temperature_for(logits, min(row["estimate"], 0.995))), ("_before", 1)):
            row[f"calibration_error{name}"] = calibration_error(softmax(logits / divisor, axis=1), labels)
    for kind in [*dict.fromkeys(row["kind"] for row in rows), ""]:
        own = [row for row in rows if kind in ("", row["kind"])]
        errors = [100 * abs(row["estimate"] - row["accuracy"]) for row in own]
        print(
            f"{kind or 'all'}: {len(own)} runs, mean error {statistics.mean(errors):.1f}, worst {max(errors):.1f}, "
            f"{sum(row['in_range'] for row in own)} in range, "
            f"calibration error {statistics.mean(row['calibration_error'] for row in own):.3f} "
            f"from {statistics.mean(row['calibration_error_before'] for row in own):.3f}"
        )
    print(fitted(rows))
    write_csv(arguments.out / "verdict.csv", rows)
    draw(rows, arguments.plot)


if __name__ == "__main__":
    main()
