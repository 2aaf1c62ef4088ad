"""NT-Xent as a loop over tiles of the similarity matrix, shared by the plain and the CUDA path.

The positive stays out of each row's log-sum-exp. A row's loss is then softplus(lse - positive), which keeps its
relative precision when the loss is close to zero, as it is at low temperatures.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from concept_kernels.reference import sum_dtype, without_autocast

CPU_TILE_ELEMENTS = 1024**2
ACCELERATOR_TILE_ELEMENTS = 4096**2
MIN_TILE_SIDE = 64
WIDEST_FUSED = 256
SMALL_PAIRS = 512
# Past these sums over all groups, tensor cores or the vendor's matrix products make up for their launches.
SMALL_COSINES, SMALL_PRODUCTS = 2**24, 2**30


def is_small(groups: int, pairs: int, width: int) -> bool:
    """Whether a batch costs less than the calls that would cut it into tiles, or share it among ranks."""
    cosines = groups * (2 * pairs) ** 2
    return pairs <= SMALL_PAIRS and cosines <= SMALL_COSINES and cosines * width <= SMALL_PRODUCTS


class Tile(NamedTuple):
    rows: slice
    columns: slice
    mirrored: bool  # also stands for its transpose, which is never computed


def tiles(total: int, own: slice, side: int) -> Iterator[Tile]:
    """Covers the own rows of a symmetric matrix, visiting one of each two tiles that mirror each other."""

    def blocks(start: int, stop: int) -> list[slice]:
        return [slice(at, min(at + side, stop)) for at in range(start, stop, side)]

    own_blocks = blocks(own.start, own.stop)
    other_blocks = blocks(0, own.start) + blocks(own.stop, total)
    for index, rows in enumerate(own_blocks):
        yield from (Tile(rows, columns, False) for columns in [rows, *other_blocks])
        yield from (Tile(rows, columns, True) for columns in own_blocks[index + 1 :])


def product(left: Tensor, right: Tensor) -> Tensor:
    """The vendor's batched matrix product, with float32 results for float16 factors."""
    if left.dtype != torch.float16:
        return torch.bmm(left, right)
    if left.is_cuda:
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left.float(), right.float())


@dataclass(frozen=True)
class TiledNTXent:
    """The loop, given the passes that run between the matrix products. `plain.py` defines each pass."""

    normalise: Callable[..., Tensor]
    fold_tile: Callable[..., None]
    row_terms: Callable[..., tuple[Tensor, Tensor, Tensor]]
    weigh_tile: Callable[..., Tensor]
    input_gradient: Callable[..., Tensor]
    tile_side: int | None = None  # even, so that no tile splits a pair

    def negative_lse(self, a: Tensor, b: Tensor, temperature: float, first: int, count: int) -> Tensor:
        own = slice(2 * first, 2 * (first + count))
        with without_autocast(a.device):
            return self._fold_tiles(self.normalise(a, b), own, 1 / temperature)

    def nt_xent(
        self, a: Tensor, b: Tensor, temperature: float, first: int, count: int, lse: Tensor | None, with_gradient: bool
    ) -> tuple[Tensor, Tensor]:
        own, scale = slice(2 * first, 2 * (first + count)), 1 / temperature
        with without_autocast(a.device):
            unit = self.normalise(a, b)
            if lse is None:
                lse = self._fold_tiles(unit, own, scale)
            losses, totals, pulls = self.row_terms(a, b, lse, scale)
            if not with_gradient:
                return losses.mean(), losses.new_empty(0)
            pushes = self._push_tiles(unit, totals, own, scale)
            return losses.mean(), self.input_gradient(a, b, pushes, pulls, first, scale / losses.numel())

    def _tiles(self, unit: Tensor, own: slice) -> Iterator[Tile]:
        elements = CPU_TILE_ELEMENTS if unit.is_cpu else ACCELERATOR_TILE_ELEMENTS
        side = max(1, math.isqrt(elements // len(unit)) // MIN_TILE_SIDE) * MIN_TILE_SIDE
        return tiles(unit.shape[1], own, self.tile_side or side)

    def _fold_tiles(self, unit: Tensor, own: slice, scale: float) -> Tensor:
        """Each own row's log-sum-exp over its negatives."""
        lse = unit.new_full(unit.shape[:2], -math.inf, dtype=sum_dtype(unit))
        for rows, columns, mirrored in self._tiles(unit, own):
            cosines = product(unit[:, rows], unit[:, columns].mT)
            self.fold_tile(cosines, lse, rows.start, columns.start, mirrored, scale)
        return lse[:, own].contiguous()

    def _push_tiles(self, unit: Tensor, totals: Tensor, own: slice, scale: float) -> Tensor:
        """For each own row, the sum of its negatives, weighted by their softmax shares in both directions."""
        pushes = totals.new_zeros(len(unit), own.stop - own.start, unit.shape[2])

        def pushes_of(block: slice) -> Tensor:
            return pushes[:, block.start - own.start : block.stop - own.start]

        for rows, columns, mirrored in self._tiles(unit, own):
            row_units, column_units = unit[:, rows], unit[:, columns]
            cosines = product(row_units, column_units.mT)
            weights = self.weigh_tile(cosines, totals, rows.start, columns.start, scale, unit.dtype)
            pushes_of(rows).add_(product(weights, column_units))
            if mirrored:
                pushes_of(columns).add_(product(weights.mT, row_units))
        return pushes


@dataclass(frozen=True, kw_only=True)
class FusedNTXent(TiledNTXent):
    """Narrow rows of 16 bits need no tiles: one kernel makes each sweep, with its products on tensor cores."""

    fused_lse: Callable[..., Tensor]
    fused_pushes: Callable[..., Tensor]

    def _fold_tiles(self, unit: Tensor, own: slice, scale: float) -> Tensor:
        if not _fuses(unit, own):
            return super()._fold_tiles(unit, own, scale)
        return self.fused_lse(unit, own.start, own.stop - own.start, scale)[0]

    def _push_tiles(self, unit: Tensor, totals: Tensor, own: slice, scale: float) -> Tensor:
        if not _fuses(unit, own):
            return super()._push_tiles(unit, totals, own, scale)
        return self.fused_pushes(unit, totals, own.start, own.stop - own.start, scale)[0]


def _fuses(unit: Tensor, own: slice) -> bool:
    return unit.dtype == torch.float16 and unit.shape[2] <= WIDEST_FUSED and own.stop > own.start
