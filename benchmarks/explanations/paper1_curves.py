"""Draws paper 1's intervention curves for the finished runs of studies/paper1_waterbirds.yaml.

python -m benchmarks.explanations.paper1_curves --data-root DATA
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

import trainer
from benchmarks import FOLDER
from benchmarks.timing import write_csv
from data_shards import open_images
from trainer.evaluation.interventions import SHARES
from trainer.studies.plan import plan, read_study

HERE = FOLDER
Curves = dict[str, dict[str, list[list[float]]]]
"""By task and method, each seed's class accuracy at `SHARES`."""


def draw(curves: Curves) -> Figure:
    figure = Figure((4.6 * len(curves), 3.6), layout="constrained")
    for axes, (task, methods) in zip(figure.subplots(1, len(curves)), curves.items(), strict=True):
        for method, seeds in methods.items():
            axes.plot(SHARES, np.mean(seeds, 0), marker="o", markersize=3, label=method)
            axes.fill_between(SHARES, np.min(seeds, 0), np.max(seeds, 0), alpha=0.15)
        axes.set(title=task, xlabel="Share of concepts corrected", ylabel="Class accuracy")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(methods))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args()
    file = HERE / "studies" / "paper1_waterbirds.yaml"
    curves: Curves = defaultdict(lambda: defaultdict(list))
    table = []
    for job in plan(read_study(file), file, arguments.runs, arguments.data_root):
        if job.config.method not in ("cbm", "cem", "concept_uda", "adapt"):
            continue
        test = open_images(str(job.config.data.test), root=arguments.data_root)
        curve = trainer.load(job.folder).intervention_curves(test)["curves"]["random"]["class_accuracy"]
        curves[job.task][job.row].append(curve)
        points = {f"{share:.0%}": value for share, value in zip(SHARES, curve, strict=True)}
        table.append({"task": job.task, "row": job.row, "seed": job.seed, **points})
    write_csv(HERE / "results" / "paper1_curves.csv", table)
    draw(curves).savefig(HERE.parent / "docs" / "images" / "paper1_curves.png", dpi=90)


if __name__ == "__main__":
    main()
