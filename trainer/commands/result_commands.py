"""The sub-commands that set several runs side by side."""

import argparse
import logging
import shlex
import shutil
from pathlib import Path
from typing import Any

from trainer.errors import InputError, TrainingError


def add_result_commands(commands: Any) -> None:
    summary = "train methods times tasks times seeds, into CSV, Markdown and LaTeX tables; run it again to resume"
    study = commands.add_parser("study", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    study.add_argument("study", type=Path, metavar="FILE", help="a YAML file with methods, tasks and seeds")
    study.add_argument("--data-root", type=Path, help="where the data sets lie (default: each recipe's data.root)")
    study.add_argument("--runs", type=Path, default=Path("runs/studies"), help="default: runs/studies")
    study.add_argument("--out", type=Path, help="the folder for the tables (default: that of the runs)")
    study.add_argument("--jobs", type=int, default=1, help="runs at a time (default: 1)")
    study.add_argument("--threads", type=int, help="threads for each run (default: its share of the cores)")
    study.add_argument("--launcher", type=shlex.split, default=[], help="such as 'accelerate launch --num_processes 8'")
    study.set_defaults(run=_study)

    summary = "show runs' results side by side, with the settings that differ"
    compare = commands.add_parser("compare", help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    compare.add_argument("run_dirs", type=Path, nargs="+", metavar="RUN_DIR")
    compare.set_defaults(run=_compare)


def _study(arguments: argparse.Namespace) -> int:
    from trainer.storage.outputs import check_output, output
    from trainer.studies.freshness import on_todays_data
    from trainer.studies.plan import plan, read_study
    from trainer.studies.running import train_all
    from trainer.studies.tables import Results, differing_protocols

    if arguments.jobs < 1 or (arguments.threads is not None and arguments.threads < 1):
        raise InputError("--jobs and --threads must be at least 1.")
    if arguments.launcher and not shutil.which(arguments.launcher[0]):
        raise InputError(f"--launcher: there is no command {arguments.launcher[0]}.")
    study, out = read_study(arguments.study), arguments.out or arguments.runs
    if out.is_file():
        raise InputError(f"--out: {out} is a file. Name a folder for the three tables.")
    name = arguments.study.stem
    files = [out / f"{name}.{ending}" for ending in ("csv", "md", "tex")]
    for file in files:
        check_output(file, begins=b"")
    jobs = on_todays_data(list(plan(study, arguments.study, arguments.runs, arguments.data_root)))
    if differences := differing_protocols(study, jobs):
        logging.getLogger(__name__).warning("%s The study's `recipe` gives them all one.", differences.strip())
    train_all(jobs, arguments.launcher, arguments.jobs, arguments.threads)
    results = Results(study, jobs)
    if not results.finished:
        raise TrainingError("No run finished, so no table was written.")
    for file, text in zip(files, (results.csv(), results.markdown(), results.latex()), strict=True):
        with output(file, begins=b"") as stream:
            stream.write(text.encode())
    print(f"{results.markdown()}\nWrote {out / name}.csv, .md and .tex")
    return int(len(results.finished) < len(jobs))


def _compare(arguments: argparse.Namespace) -> None:
    from trainer.studies.comparison import comparison

    folders = [path for path in arguments.run_dirs if not path.is_file()]  # `runs/studies/*` also matches logs
    print(comparison(folders or arguments.run_dirs))
