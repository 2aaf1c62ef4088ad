"""Presents a loaded native library as `Kernels`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from concept_kernels import build
from concept_kernels.interface import Kernels
from concept_kernels.targets import cpu_target, cuda_target
from concept_kernels.tiling import WIDEST_FUSED, FusedNTXent, TiledNTXent, is_small
from concept_kernels.view_steps import as_steps, blur_radius, upload

_FEW_PAIRS = 64  # with more, tensor cores make up for the sweeps' further launches


def load(device: torch.device) -> Kernels:
    if device.type == "cpu":
        return cpu_kernels(build.load(cpu_target()))
    major, minor = torch.cuda.get_device_capability(device)
    return cuda_kernels(build.load(cuda_target(major, minor)), fuses=major >= 8)


def cpu_kernels(ops: Any) -> Kernels:
    render = functools.partial(_render_view, ops.render_view.default)
    return Kernels(
        ops.mix_forward.default, ops.mix_backward.default, ops.negative_lse.default, ops.nt_xent.default, render
    )


def cuda_kernels(ops: Any, tile_side: int | None = None, fuses: bool = False) -> Kernels:
    """With a `tile_side`, small batches take the path of large ones. `fuses` needs compute capability 8.0."""
    passes = (ops.normalise, ops.fold_tile, ops.row_terms, ops.weigh_tile, ops.input_gradient)
    normalise, fold_tile, row_terms, weigh_tile, input_gradient = (op.default for op in passes)
    tiled = TiledNTXent(normalise, fold_tile, row_terms, weigh_tile, input_gradient, tile_side)
    if fuses:
        tiled = FusedNTXent(**vars(tiled), fused_lse=ops.fused_lse.default, fused_pushes=ops.fused_pushes.default)
    small = ops.small_nt_xent.default

    def nt_xent(
        a: Tensor, b: Tensor, temperature: float, first: int, count: int, lse: Tensor | None, with_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        prefers_sweeps = fuses and a.dtype != torch.float32 and a.shape[2] <= WIDEST_FUSED and a.shape[1] > _FEW_PAIRS
        if lse is None and tile_side is None and is_small(*a.shape) and not prefers_sweeps:
            return small(a, b, temperature, with_gradient)
        return tiled.nt_xent(a, b, temperature, first, count, lse, with_gradient)

    render = functools.partial(_render_view, ops.render_view.default)
    return Kernels(ops.mix_forward.default, ops.mix_backward.default, tiled.negative_lse, nt_xent, render)


def _render_view(op: Callable[..., Tensor], crops: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return op(crops, upload(table, crops.device), max(1, blur_radius(as_steps(table))), dtype)
