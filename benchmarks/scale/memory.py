"""Trains a small `unified` for 10,000 steps, with logs, checkpoints and evaluations, and reads back its memory.

python -m benchmarks.scale.memory [--out DIR]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import RESULTS
from benchmarks.timing import write_csv
from trainer.pipeline import train
from trainer.recipes.loading import load_config

STEPS = 10_000
SMALL = ["--config=demo", "--backbone=small", "--batch_size=2", "--data.image_size=8", "--eval_every=500"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = train(load_config([*SMALL, "--checkpoint_every=500", f"--steps={STEPS}", f"--run_dir={folder}"]))
        if outcome.metrics is None:
            raise SystemExit(outcome.exit_status)
        log = EventAccumulator(f"{folder}/tensorboard").Reload()
    curves = {tag.removeprefix("memory/"): log.Scalars(tag) for tag in log.Tags()["scalars"] if "memory/" in tag}
    tenth = STEPS // 10
    rows = [
        {"up_to_step": end}
        | {
            name: statistics.median(p.value for p in curve if end - tenth < p.step <= end)
            for name, curve in curves.items()
        }
        for end in range(tenth, STEPS + 1, tenth)
    ]
    write_csv(arguments.out / "memory.csv", rows)
    print((arguments.out / "memory.csv").read_text())


if __name__ == "__main__":
    main()
