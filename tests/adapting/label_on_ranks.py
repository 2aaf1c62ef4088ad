"""Labels a made-up target of five blocks under a launcher, and saves what each rank got and read."""

import sys

import torch
import torch.distributed as dist

from benchmarks.scale.adapt_scale import World
from trainer.adaptation import kinds


class Watched(World):
    read = 0

    def features(self, images):
        self.read += len(images) * (images.packs == self.target.packs)
        return super().features(images)


if __name__ == "__main__":
    kinds.BLOCK = 300
    dist.init_process_group("gloo")
    world = Watched(240, 1500, 12, (48, 64))
    torch.save((tuple(world.labelled()), world.read), f"{sys.argv[1]}{dist.get_rank()}")
