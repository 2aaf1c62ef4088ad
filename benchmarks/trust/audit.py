"""Simulated audits of finished runs: the interval, the error bound, recalibration and the drift test.

python -m benchmarks.trust.audit RUNS...

RUNS are as for `benchmarks.trust.verdict`. Nothing here was fitted to data. For the interval and the bound, a run's
test set is the population, and an audit draws from it with replacement.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax
from scipy.stats import binomtest
from tabulate import tabulate

from benchmarks import RESULTS
from benchmarks.timing import write_csv
from benchmarks.trust.finished import KINDS, Finished, finished_runs
from trainer.trust.abstention import gaps_of, largest_gap, least_margin, margins_of
from trainer.trust.calibration import calibration_error, temperature_from_labels
from trainer.trust.drift import FALSE_ALARMS, Reference
from trainer.trust.intervals import interval

AUDITS, SPLITS, LABELS, MORE_LABELS, MAX_ERROR, COVERAGE, BATCH = 1000, 50, 100, 400, 0.05, 0.9, 100
Row = dict[str, Any]


@functools.cache
def bounds(right: int) -> tuple[float, float, float]:
    """Ours, and the width of SciPy's Clopper-Pearson interval."""
    theirs = binomtest(right, LABELS).proportion_ci()
    return *interval(right, LABELS), theirs.high - theirs.low


def guarantees(run: Finished, random: np.random.Generator) -> Row:
    margins, gaps = margins_of(run.logits), gaps_of(run.logits, run.labels)
    right, audits = gaps == 0, random.integers(len(gaps), size=(AUDITS, MORE_LABELS))
    low, high, theirs = np.array([bounds(int(count)) for count in right[audits[:, :LABELS]].sum(1)]).T
    row = {"covered": np.mean((low <= right.mean()) & (right.mean() <= high)), "width": np.mean(high - low)}
    row |= {"width_of_scipy": theirs.mean()}
    for size in (LABELS, MORE_LABELS):
        accepted = [margins > least_margin(margins[rows], right[rows], MAX_ERROR) for rows in audits[:, :size]]
        row[f"broken_{size}"] = np.mean([(~right[own]).sum() > MAX_ERROR * own.sum() for own in accepted])
        row[f"accepted_{size}"] = np.mean(accepted)
    return row | {"in_set": np.mean([gaps <= largest_gap(gaps[rows], COVERAGE) for rows in audits[:, :LABELS]])}


def on_other_images(run: Finished, random: np.random.Generator) -> Row:
    """The audited images are left out. `floor` is the error that so few images show at a perfect calibration."""
    rows = []
    for _ in range(SPLITS):
        audited, others = np.split(random.permutation(len(run.labels)), [LABELS])
        temperature = temperature_from_labels(run.logits[audited], run.labels[audited])
        after, before = (softmax(run.logits[others] / own, 1) for own in (temperature, 1))
        ideal = np.where(random.random(len(others)) < after.max(1), after.argmax(1), -1)
        row = {"calibration_before": calibration_error(before, run.labels[others])}
        row |= {"calibration_after": calibration_error(after, run.labels[others])}
        row |= {"calibration_floor": calibration_error(after, ideal)}
        reference, same = Reference.of(run.features[audited]), run.features[others[:BATCH]]
        foreign = random.permutation(run.source.numpy())[:BATCH]
        batches = {
            "same": same,
            "source": foreign,
            "quarter": np.concatenate([same[: BATCH * 3 // 4], foreign[: BATCH // 4]]),
        }
        assert reference is not None
        for name, batch in batches.items():
            row[f"drift_{name}"] = reference.p_value(batch.mean(0), len(batch)) < FALSE_ALARMS
        rows.append(row)
    return {key: np.mean([row[key] for row in rows]) for key in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments, rows = parser.parse_args(), []
    for run in finished_runs(arguments.runs):
        if len(run.labels) >= 3 * LABELS and run.variant != "same_domain":
            random = np.random.default_rng(0)
            rows.append(run.title() | guarantees(run, random) | on_other_images(run, random))
    write_csv(arguments.out / "audit.csv", rows)
    groups = {kind: own for kind in (*KINDS, "all") if (own := [row for row in rows if kind in ("all", row["kind"])])}
    table = [["runs", *map(len, groups.values()), None, None]]
    for key in list(rows[0])[list(rows[0]).index("accuracy") :]:
        values = [row[key] for row in rows]
        table.append([key, *(np.mean([row[key] for row in own]) for own in groups.values()), min(values), max(values)])
    print(tabulate(table, ["", *groups, "least", "most"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
