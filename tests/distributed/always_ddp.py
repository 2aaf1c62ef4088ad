"""`trainer/main.py` under torchrun, with DDP over NCCL even on one GPU, where Accelerate would leave it out."""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator

from trainer.commands.cli import main


def wrap(accelerator, model):
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    return torch.nn.parallel.DistributedDataParallel(model, [0], **accelerator.ddp_handler.to_kwargs())


if __name__ == "__main__":
    if torch.cuda.device_count() == 1:
        Accelerator.prepare_model = wrap
    sys.exit(main(["train", *sys.argv[1:]]))
