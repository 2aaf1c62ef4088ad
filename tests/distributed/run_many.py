"""Trains several runs in one launch, since each launch costs far more than a run.

The plan is a JSON list of [flags, step]: the last rank signals itself to stop during that step, if there is one.
A run whose folder is called "watched" notes where its steps read a tensor's values.
"""

import functools
import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

from tests.device_reads import noting_reads
from tests.traced import compile_with
from trainer.engine.stepper import Stepper
from trainer.pipeline import train
from trainer.recipes.loading import load_config


def main():
    take_step = Stepper.step
    torch.compile = functools.partial(compile_with, "aot_eager")
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
    else:
        dist.init_process_group("gloo")
    for flags, stop_at in json.loads(Path(sys.argv[1]).read_text()):
        config = load_config(flags)

        def step(self, batches, step, stop_at=stop_at):
            with Path(self.config.run_dir, f"seen-{dist.get_rank()}.txt").open("a") as stream:
                print(*batches["source"].index.tolist(), file=stream)
            if step.index == stop_at and dist.get_rank() == dist.get_world_size() - 1:
                os.kill(os.getpid(), signal.SIGUSR1)
            return take_step(self, batches, step)

        Stepper.step = step
        with (
            noting_reads(Path(config.run_dir, f"reads-{dist.get_rank()}.txt"))
            if "watched" in config.run_dir
            else nullcontext()
        ):
            train(config)
        dist.barrier()
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
