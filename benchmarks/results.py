"""Runs a study, a list of recipes and seeds, and writes its results table. Run it again to resume.

python -m benchmarks.results benchmarks/studies/NAME.yaml --data-root DATA [--jobs 2 --threads 1]
"""

import argparse
import csv
import json
import os
import re
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import yaml

from trainer.config import Section
from trainer.recipes import flatten


class Row(Section):
    name: str
    recipe: str
    settings: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    seeds: list[int] = [0]  # noqa: RUF012
    paper: str = ""
    """The published figure, to stand beside ours."""


class Study(Section):
    columns: dict[str, str]
    """Title to a dotted key of metrics.json. With "%" in it the value is shown times 100; with "ms", times 1,000."""
    rows: list[Row]
    protocol: str = ""
    """How these runs differ from the published ones. It stands under the table."""


def run_folder(runs: Path, row: Row, seed: int) -> Path:
    """Named by what is trained, so that studies share the runs that they have in common."""
    words = [row.recipe, *(f"{key}={value}" for key, value in sorted(row.settings.items())), f"seed={seed}"]
    return runs / re.sub(r"[^\w.=,-]", "_", ",".join(words))


def train(row: Row, seed: int, arguments: argparse.Namespace) -> None:
    folder = run_folder(arguments.runs, row, seed)
    if (folder / "metrics.json").exists():
        return
    # The seed also picks the few-shot images, so that the spread includes the luck of that draw.
    flags = {"config": row.recipe, "data.root": arguments.data_root, "seed": seed, "data.split_seed": seed}
    flags |= row.settings | {"run_dir": folder}
    command = [sys.executable, "-m", "trainer.main", *(f"--{key}={value}" for key, value in flags.items())]
    threads = {"OMP_NUM_THREADS": str(arguments.threads)} if arguments.threads else {}
    result = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True, check=False)
    print(f"{row.name}, seed {seed}: {result.stderr[-2000:] if result.returncode else 'done'}", flush=True)


def read_figures(study: Study, runs: Path) -> list[dict[str, Any]]:
    figures = []
    for row in study.rows:
        for seed in row.seeds:
            file = run_folder(runs, row, seed) / "metrics.json"
            if file.exists():
                metrics = flatten(json.loads(file.read_text()))
                values = {title: _value(metrics.get(key), title) for title, key in study.columns.items()}
                figures.append({"row": row.name, "recipe": row.recipe, "seed": seed, **values})
    return figures


def _value(value: float | None, title: str) -> float | None:
    return None if value is None else round(value * _unit(title)[0], 4)


def _unit(title: str) -> tuple[int, int]:
    """The factor on a column's values, and their decimals."""
    return (100, 1) if "%" in title else (1000, 0) if "ms" in title.split() else (1, 2)


def markdown(study: Study, figures: list[dict[str, Any]]) -> str:
    """Each cell is the mean over the finished seeds and their standard deviation."""
    has_paper = any(row.paper for row in study.rows)
    titles = ["", "Seeds", *study.columns, *(["Paper"] if has_paper else [])]
    lines = [titles, ["---"] * len(titles)]
    for row in study.rows:
        finished = [figure for figure in figures if figure["row"] == row.name]
        cells = [_cell([f[title] for f in finished if f[title] is not None], title) for title in study.columns]
        lines.append([row.name, str(len(finished)), *cells, *([row.paper] if has_paper else [])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(values: list[float], title: str) -> str:
    if not values:
        return "-"
    digits = _unit(title)[1]
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    parser.add_argument("--data-root", type=Path, default=Path("data"))
    parser.add_argument("--runs", type=Path, default=Path("runs/studies"), help="where the run folders go")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", help="where the tables go")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--threads", type=int, help="threads per run (default: all cores)")
    arguments = parser.parse_args()
    study = Study.model_validate(yaml.safe_load(arguments.study.read_bytes()))
    wanted = [(row, seed) for row in study.rows for seed in row.seeds]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda job: train(job[0], job[1], arguments), wanted))
    figures = read_figures(study, arguments.runs)
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (arguments.out / f"{arguments.study.stem}.csv").open("w", newline="") as stream:
        table = csv.DictWriter(stream, ["row", "recipe", "seed", *study.columns], lineterminator="\n")
        table.writeheader()
        table.writerows(figures)
    text = f"{markdown(study, figures)}\n\n{study.protocol}".strip() + "\n"
    (arguments.out / f"{arguments.study.stem}.md").write_text(text, encoding="utf-8")
    print(text, end="")
    return 0 if len(figures) == len(wanted) else 1


if __name__ == "__main__":
    sys.exit(main())
