"""Measures each rank's memory under DDP and the ZeRO stages, with ViT-B/16 and AdamW.

python -m benchmarks.scale.zero_memory [--processes N] [--out DIR]
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks import RESULTS
from benchmarks.speed.workload import make_images, make_trainer
from benchmarks.timing import write_csv
from trainer.collectives import gather_rows, rank, world_size
from trainer.recipes.loading import shipped_folder

ENGINES = {
    "ddp": "multi_gpu" if torch.cuda.is_available() else "cpu",
    "zero1": "zero1",
    "zero2": "zero2",
    "zero3": "zero3",
}


def measure(folder: Path) -> None:
    """Runs on every rank. Small images and batches keep activations, which no stage divides, out of the figures."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    settings = json.loads((folder / "settings.json").read_text())
    settings |= {"backbone": "vit_base_patch16_224", "data.image_size": 32, "optim.name": "adamw", "loader": "memory"}
    trainer = make_trainer("concept_uda/demo", settings, device)
    for _ in range(3):
        trainer.step()
    gc.collect()
    if device.type == "cuda":
        held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    else:
        held, peak = psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    held, peak = gather_rows(torch.tensor([[held, peak]], device=trainer.stepper.device)).amax(0).tolist()
    if rank() == 0:
        row = {"engine": trainer.stepper.name, "ranks": world_size(), "device": device.type}
        (folder / "row.json").write_text(json.dumps(row | {"between_steps_mb": held >> 20, "peak_mb": peak >> 20}))
    torch.distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = make_images(folder, classes=4, per_class=8, side=32) | {"batch_size": 2 * arguments.processes}
        (folder / "settings.json").write_text(json.dumps(settings, default=str))
        for file in ENGINES.values():
            launch = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
            launch += [f"--config_file={shipped_folder('launch_files', 'launch') / file}.yaml"]
            launch += [
                f"--num_processes={arguments.processes}",
                "-m",
                "benchmarks.scale.zero_memory",
                f"--measure={folder}",
            ]
            # glibc then returns freed tensors to the system at once, so resident memory is what is in use.
            subprocess.run(launch, check=True, env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"})
            rows.append(json.loads((folder / "row.json").read_text()))
    out = arguments.out / f"zero_memory_{rows[0]['device']}.csv"
    write_csv(out, rows)
    print(out.read_text())


if __name__ == "__main__":
    main()
