"""Draws class accuracy against the share of concepts corrected, for the finished runs of studies/interventions.yaml.

python -m benchmarks.interventions --data-root DATA
"""

import argparse
from pathlib import Path

import yaml
from matplotlib.figure import Figure

import trainer
from benchmarks.results import Study, run_folder
from benchmarks.timing import write_csv
from data_shards import open_images
from trainer.explain.figures import draw_curves
from trainer.recipes import load_config

HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
    arguments = parser.parse_args()
    study = Study.model_validate(yaml.safe_load((HERE / "studies" / "interventions.yaml").read_bytes()))
    figure, table = Figure((3.4 * len(study.rows), 3.2), layout="constrained"), []
    for axes, row in zip(figure.subplots(1, len(study.rows)), study.rows, strict=True):
        data = load_config(["--config", row.recipe]).data
        test = open_images(str(data.test), root=arguments.data_root, skip_broken=data.skip_broken)
        result = trainer.load(run_folder(arguments.runs, row, row.seeds[0])).intervention_curves(test)
        draw_curves(axes, result, "class_accuracy")
        axes.set_title(row.name)
        for order, curve in result["curves"].items():
            for place, share in enumerate(result["shares"]):
                point = {measure: values[place] for measure, values in curve.items()}
                table.append({"task": row.name, "order": order, "share": share, **point})
    write_csv(HERE / "results" / "intervention_curves.csv", table)
    figure.savefig(HERE.parent / "docs" / "images" / "interventions.png", dpi=90)


if __name__ == "__main__":
    main()
