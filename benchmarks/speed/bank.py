"""Times a training step of rce with each prototype bank, at DomainNet-126's class count.

python -m benchmarks.speed.bank [--device cuda] [--out DIR]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks import RESULTS
from benchmarks.speed.workload import make_images, make_trainer
from benchmarks.timing import hardware, seconds, write_csv

MODES = ("literal", "exact", "rolling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    device = arguments.device
    with tempfile.TemporaryDirectory() as folder:
        data = make_images(Path(folder), classes=126, per_class=6, side=96)
        settings = {"backbone": "resnet34", "data.image_size": 96, "data.shots": 3, "select": "last", "patience": 0}
        trainer = make_trainer("common/paper2_photos", data | settings, device)
        method = trainer.stepper.method
        refresh, bank_seconds = method.before_step, []
        method.before_step = lambda step: bank_seconds.append(seconds(lambda: refresh(step), device))  # type: ignore[method-assign]

        def time_step(mode: str) -> tuple[float, float]:
            method.settings.bank = mode
            return seconds(trainer.step, device), bank_seconds[-1]

        for mode in MODES if device.type == "cuda" else ("exact",):
            time_step(mode), time_step(mode)  # warm-up, and past the step that first fills the bank
        # The modes take turns on one model, so that a drift in the machine's speed touches all alike.
        rounds = [{mode: time_step(mode) for mode in MODES} for _ in range(arguments.rounds)]
    step, bank = ({mode: statistics.median(r[mode][part] for r in rounds) for mode in MODES} for part in (0, 1))
    rows = [
        {
            "bank": mode,
            "seconds_per_step": step[mode],
            "speed_over_literal": step["literal"] / step[mode],
            "bank_share_of_step": bank[mode] / step[mode],
            "hardware": hardware(device),
            "torch": torch.__version__,
        }
        for mode in MODES
    ]
    write_csv(arguments.out / f"bank_{device.type}.csv", rows)
    print((arguments.out / f"bank_{device.type}.csv").read_text())


if __name__ == "__main__":
    main()
