"""Draws class accuracy against the share of concepts corrected, for the finished runs of studies/interventions.yaml.

python -m benchmarks.explanations.interventions --data-root DATA
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

import trainer
from benchmarks import FOLDER
from benchmarks.timing import write_csv
from data_shards import open_images
from trainer.explain.figures import draw_curves
from trainer.studies.plan import plan, read_study

HERE = FOLDER


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args()
    file = HERE / "studies" / "interventions.yaml"
    study = read_study(file)
    jobs = list(plan(study, file, arguments.runs, arguments.data_root))[: len(study.rows)]  # each row's first seed
    figure, table = Figure((3.4 * len(jobs), 3.2), layout="constrained"), []
    for axes, job in zip(figure.subplots(1, len(jobs)), jobs, strict=True):
        data = job.config.data
        test = open_images(str(data.test), root=arguments.data_root, skip_broken=data.skip_broken)
        result = trainer.load(job.folder).intervention_curves(test)
        draw_curves(axes, result, "class_accuracy")
        axes.set_title(job.row)
        for order, curve in result["curves"].items():
            for place, share in enumerate(result["shares"]):
                point = {measure: values[place] for measure, values in curve.items()}
                table.append({"task": job.row, "order": order, "share": share, **point})
    write_csv(HERE / "results" / "intervention_curves.csv", table)
    figure.savefig(HERE.parent / "docs" / "images" / "interventions.png", dpi=90)


if __name__ == "__main__":
    main()
