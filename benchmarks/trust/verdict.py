"""The estimate of a target's accuracy against the truth, other estimators, and the calibration that follows.

python -m benchmarks.suite --data-root DATA --runs runs/suite
python -m benchmarks.trust.verdict runs/suite --digits runs/digits --data-root DATA

Each run is estimated by a fit that saw no run of its data set. The fit to all is printed, for
`trainer.trust.estimate.Fit`. With --digits, short runs with trained backbones are made there and added.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax
from tabulate import tabulate

from benchmarks import FOLDER, RESULTS
from benchmarks.timing import write_csv
from benchmarks.trust.finished import KINDS, Finished, finished_runs, train_digits
from trainer.adaptation.labelling import Hints
from trainer.adaptation.space import Space
from trainer.trust.calibration import calibration_error, temperature_for, temperature_from_estimate
from trainer.trust.cross_validation import cross_validated
from trainer.trust.estimate import Fit, agreement_of, slack_of, with_labels
from trainer.trust.grading import grade
from trainer.trust.signals import kind_of_features, read_signals

Row = dict[str, Any]
OTHERS = ("confidence", "atc", "cot", "source_models", "clusters")
_TRANSPORTED = 500
_SAFER_LOW, _SAFER_HIGH = 1.2, 0.5
"""Runs of a few data sets differ less than those of new ones will, so both bounds move outwards."""


def observed(run: Finished) -> Row:
    """What the run's review finds, and the estimators that it is compared with."""
    space, classes = Space(run.source, run.source_labels, run.widths), torch.arange(run.target_logits.shape[1])
    teachers, answers = {name: Hints(*own) for name, own in run.teachers.items()}, run.target_logits.argmax(1)
    source, target = run.source.split(run.widths, 1), run.target.split(run.widths, 1)
    features = kind_of_features(space, run.is_frozen)
    signals = read_signals(features, source, run.source_labels, classes, target, answers, teachers, run.known)
    row = run.title() | signals._asdict() | {"clusters": signals._replace(features="photos").agreement}
    row |= {"images": len(answers), "labels": int((run.known >= 0).sum()), "signals": signals}
    if row["labels"] and run.is_frozen:
        given = run.source, run.source_labels, run.target, run.target_logits, run.known, [*teachers.values()]
        row["cross_validated"] = cross_validated(space, *given)
    row |= by_confidence(run, space.held_out_accuracy(run.source, run.source_labels, classes))
    return row | {"arrays": (run.target_logits.numpy(), run.logits, run.labels)}


def by_confidence(run: Finished, source_accuracy: float) -> Row:
    """ATC (Garg et al. 2022) and COT (Lu et al. 2023). A probe's held-out accuracy stands in for the model's."""
    temperature = temperature_for(run.source_logits.numpy(), source_accuracy)
    source, target = (softmax(own.numpy() / temperature, 1) for own in (run.source_logits, run.target_logits))
    some = target[:_TRANSPORTED]
    shared = some[:, np.sort(run.source_labels.numpy())[np.linspace(0, len(source) - 1, len(some)).astype(int)]]
    return {
        "confidence": float(run.target_logits.softmax(1).amax(1).mean()),
        "atc": float((target.max(1) >= np.quantile(source.max(1), max(0, 1 - source_accuracy))).mean()),
        "cot": float(shared[linear_sum_assignment(shared, maximize=True)].mean()),
    }


def fitted(rows: list[Row]) -> Fit:
    """The median power, the lowest, and the one that a new run exceeds one time in ten (a conformal quantile)."""
    rows = [row for row in rows if not row["labels"]]

    def powers(side: int) -> list[float]:
        aims = (max(row["accuracy"] + side * slack_of(row["images"]), 0.01) for row in rows)
        return sorted(math.log(aim, agreement_of(row["signals"])) for aim, row in zip(aims, rows, strict=True))

    beyond = max(0, (len(rows) + 1) // 10 - 1)
    return Fit(float(np.median(powers(0))), powers(1)[-1 - beyond] * _SAFER_LOW, powers(-1)[0] * _SAFER_HIGH)


def scored(row: Row, fit: Fit) -> Row:
    estimate = fit.estimate(row["signals"], row["images"])
    if "cross_validated" in row:
        estimate = with_labels(estimate, row["cross_validated"], row["labels"])
    target, logits, labels = row["arrays"]
    own = 1 if grade(*estimate) == "cannot tell" else temperature_from_estimate(target, estimate)
    errors = {
        f"calibration_{name}": calibration_error(softmax(logits / temperature, 1), labels)
        for name, temperature in (("none", 1), ("error", own))
    }
    found = {"estimate": estimate.accuracy, "low": estimate.low, "high": estimate.high, "verdict": grade(*estimate)}
    kept = {key: value for key, value in row.items() if key not in ("signals", "arrays")}
    return kept | found | {"in_range": estimate.low <= row["accuracy"] <= estimate.high} | errors


def summed_up(rows: list[Row]) -> Row:
    def column(key: str) -> np.ndarray:
        return np.array([row[key] for row in rows])

    truth, verdicts = column("accuracy"), column("verdict")
    found = {"runs": len(rows), "in range": column("in_range").sum(), "width": (column("high") - column("low")).mean()}
    found |= {"good under 70%": ((verdicts == "good") & (truth < 0.7)).sum()}
    found |= {"cannot tell": (verdicts == "cannot tell").sum()}
    found |= {f"error of {key}": np.abs(column(key) - truth).mean() for key in ("estimate", *OTHERS)}
    found |= {key: column(key).mean() for key in ("calibration_none", "calibration_error")}
    return found | {"calibration harms": (column("calibration_error") > column("calibration_none") + 0.001).sum()}


def draw(rows: list[Row], file: Path) -> None:
    figure = Figure((6.4, 5.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.6", linewidth=1)
    for kind, marker in zip(KINDS, "os^", strict=True):
        keys = "accuracy", "estimate", "low", "high"
        truth, middle, low, high = (np.array([row[key] for row in rows if row["kind"] == kind]) for key in keys)
        axes.errorbar(truth, middle, (middle - low, high - middle), fmt=marker, elinewidth=1, alpha=0.75, label=kind)
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="True accuracy", ylabel="Estimate and its 90% range")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--digits", type=Path)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=FOLDER.parent / "docs/images/verdict.png")
    arguments = parser.parse_args()
    if arguments.digits:
        train_digits(arguments.digits, arguments.data_root)
    with torch.no_grad():
        seen = [observed(run) for run in finished_runs([*arguments.runs, *filter(None, [arguments.digits])])]
    rows = [scored(row, fitted([other for other in seen if other["data_set"] != row["data_set"]])) for row in seen]
    groups = {kind: own for kind in (*KINDS, "all") if (own := [row for row in rows if kind in ("all", row["kind"])])}
    sums = [summed_up(own) for own in groups.values()]
    print(tabulate([[key, *(own[key] for own in sums)] for key in sums[0]], list(groups), floatfmt=".3f"))
    print(fitted(seen))
    write_csv(arguments.out / "verdict.csv", rows)
    draw(rows, arguments.plot)


if __name__ == "__main__":
    main()
