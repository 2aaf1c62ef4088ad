"""Presents a loaded native library as `Kernels`."""

from typing import Any

import torch

from concept_kernels import build
from concept_kernels.interface import Kernels
from concept_kernels.targets import cpu_target, cuda_target
from concept_kernels.tiling import TiledNTXent


def load(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return cpu_kernels(build.load(cpu_target()))
    return cuda_kernels(build.load(cuda_target(*torch.cuda.get_device_capability(device))))


def cpu_kernels(ops: Any) -> Kernels:
    return Kernels(ops.mix_forward.default, ops.mix_backward.default, ops.negative_lse.default, ops.nt_xent.default)


def cuda_kernels(ops: Any, tile_side: int | None = None) -> Kernels:
    passes = (ops.normalise, ops.fold_tile, ops.row_terms, ops.weigh_tile, ops.input_gradient)
    normalise, fold_tile, row_terms, weigh_tile, input_gradient = (op.default for op in passes)
    tiled = TiledNTXent(normalise, fold_tile, row_terms, weigh_tile, input_gradient, tile_side)
    return Kernels(ops.mix_forward.default, ops.mix_backward.default, tiled.negative_lse, tiled.nt_xent)
