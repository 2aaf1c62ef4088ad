"""Runs the real command, `accelerate launch trainer/main.py`.

python -m benchmarks.speed.command threads    # on a CPU: a ResNet-50's steps, against the bare backbone on all cores
python -m benchmarks.speed.command engines    # on a GPU: the demo as it is, eager and under each ZeRO stage
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks import FOLDER, RESULTS
from benchmarks.speed.step import CASES, case_settings, floor
from benchmarks.timing import CPU, hardware, seconds, write_csv
from trainer.distributed.allocator import keep_freed_memory
from trainer.recipes.loading import load_config, shipped_folder

MAIN = FOLDER.parent / "trainer" / "main.py"
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]


def launch(launcher: Sequence[str], settings: dict[str, Any], run_dir: Path) -> dict[str, Any]:
    flags = [f"--{key}={value}" for key, value in (settings | {"run_dir": run_dir}).items()]
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    result = subprocess.run(
        [*launcher, str(MAIN), *flags], env=environment, capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise RuntimeError(f"{run_dir.name} failed:\n{result.stderr[-3000:]}")
    return json.loads((run_dir / "metrics.json").read_text())


def threads_rows(folder: Path, rehearse: bool) -> list[dict[str, Any]]:
    case = CASES["resnet50"]._replace(backbone="test_resnet", classes=3, cpu=(40, 4)) if rehearse else CASES["resnet50"]
    settings = {"config": case.recipe, **case_settings(case, folder, CPU), "steps": 8, "data.source_validation": 0}
    keep_freed_memory()
    bare = floor(case, load_config([f"--{key}={value}" for key, value in settings.items()]), "fp32", CPU)
    bare()
    rows = []
    for name, flags in (("as typed", []), ("one thread", ["--num_cpu_threads_per_process=1"])):
        metrics = launch([*ACCELERATE, *flags], settings, folder / name)
        bare_seconds = statistics.median(seconds(bare) for _ in range(3))
        row = {"launch": name, "threads": metrics["threads"], "seconds_per_step": metrics["seconds_per_step"]}
        rows.append(row | {"floor_seconds": bare_seconds, "share_of_floor": bare_seconds / row["seconds_per_step"]})
    return rows


def engines_rows(folder: Path, rehearse: bool) -> list[dict[str, Any]]:
    """They run side by side to save time, so their speeds are not reported."""
    runs: dict[str, tuple[list[str], dict[str, Any]]] = {"default": (ACCELERATE, {})}
    runs["eager"] = ACCELERATE, {"graph": False}
    for stage in ((2,) if rehearse else (1, 2, 3)) if find_spec("deepspeed") else ():
        file = shipped_folder("launch_files", "launch") / f"zero{stage}.yaml"
        port = f"--main_process_port={29600 + os.getpid() % 1000 * 4 + stage}"
        own = {"compile": stage < 3 and not rehearse}
        runs[f"zero{stage}"] = [*ACCELERATE, f"--config_file={file}", "--num_processes=1", port], own
    runs = dict([runs.popitem()]) if rehearse else runs  # most of a tiny run is its start
    settings = {"steps": 2, "batch_size": 4} if rehearse else {"steps": 400, "eval_every": 400}

    def row(name: str) -> dict[str, Any]:
        launcher, own = runs[name]
        metrics = launch(launcher, settings | own, folder / name)
        print(name, metrics.get("graph", ""), metrics["target"]["accuracy"], flush=True)  # in case another run fails
        facts = {key: metrics.get(key, "") for key in ("engine", "graph", "compiled", "precision", "kernels", "steps")}
        return {"run": name, **facts, "target_accuracy": metrics["target"]["accuracy"]}

    with ThreadPoolExecutor(len(runs)) as pool:
        return list(pool.map(row, runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["threads", "engines"])
    parser.add_argument("--rehearse", action="store_true", help="tiny runs on the CPU; the figures mean nothing")
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    on_gpu = arguments.what == "engines" and not arguments.rehearse
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        rows = (threads_rows if arguments.what == "threads" else engines_rows)(Path(folder), arguments.rehearse)
    facts = {"hardware": hardware(torch.device("cuda" if on_gpu else "cpu")), "torch": torch.__version__}
    write_csv(file := arguments.out / f"command_{arguments.what}.csv", [row | facts for row in rows])
    print(file.read_text())


if __name__ == "__main__":
    main()
