"""What a method asks of a loader, and what it gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from data_shards.image_set import ImageSet
from data_shards.order import BalancedOrder, rows_at
from data_shards.view import View

if TYPE_CHECKING:  # DALI's readers are fresh processes that import this module and need no torch
    from torch import Tensor


@dataclass(frozen=True)
class Stream:
    """An endless sequence of batches from one set."""

    images: ImageSet
    batch_size: int
    """Over all ranks together."""
    views: Mapping[str, View]
    random_draws: int = 0
    """How many uniform numbers each sample brings in `Batch.random`."""
    balanced: bool = False
    """Every class comes equally often, in place of every image."""

    def rows_at(self, positions: np.ndarray, seed: int, name: str) -> np.ndarray:
        if self.balanced:
            return self._balanced_order.rows_at(positions, seed, name)
        return rows_at(positions, len(self.images), seed, name)

    @cached_property
    def _balanced_order(self) -> BalancedOrder:
        return BalancedOrder(self.images.labels)


@dataclass(frozen=True)
class Batch:
    """One rank's samples. Every tensor is on the device."""

    views: dict[str, Tensor]
    """[B, 3, S, S] from 0 to 1, channels last; float32 unless another type was asked for."""
    labels: Tensor | None
    """int64 [B]; -1 is unknown. None if the set has no classes."""
    concepts: Tensor | None
    """float32 [B, K]; -1 is unknown. None if the set has no concepts."""
    index: Tensor
    """int64 [B]: each sample's row in the ImageSet."""
    valid: Tensor
    """bool [B]: false for the padding of an evaluation batch."""
    random: Tensor
    """float32 [B, random_draws], uniform and seeded by position."""

    def __len__(self) -> int:
        return len(self.index)

    def map(self, change: Callable[[Tensor], Tensor]) -> Batch:
        """The batch with `change` applied to each of its tensors."""
        return Batch(
            {name: change(pixels) for name, pixels in self.views.items()},
            None if self.labels is None else change(self.labels),
            None if self.concepts is None else change(self.concepts),
            change(self.index),
            change(self.valid),
            change(self.random),
        )

    def chunk(self, n: int) -> list[Batch]:
        """Exactly `n` contiguous micro-batches, whose sizes differ by at most one."""

        def piece(i: int) -> Batch:
            return self.map(lambda tensor: tensor.tensor_split(n)[i])

        return [piece(i) for i in range(n)]
