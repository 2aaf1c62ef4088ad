"""Shows both domains at the resolution of the coarser one, since detail that only one has is a shift of its own."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.labelled import Features

_FINER = 1.5
"""An image counts as finer from this many times the pixels along a side."""


class Resolution(NamedTuple):
    pixels: int
    """Along the shorter side of the coarser domain's median image."""

    @classmethod
    def shared_by(cls, source: ImageSet, target: ImageSet, image_size: int) -> Self | None:
        """None if a backbone that takes `image_size` pixels sees about as much detail in both."""
        coarser, finer = sorted(min(image_size, int(np.median(own.sizes.min(1)))) for own in (source, target))
        return cls(coarser) if finer >= _FINER * coarser else None

    def is_finer(self, images: ImageSet) -> np.ndarray:
        return images.sizes.min(1) >= _FINER * self.pixels

    def features(
        self, images: ImageSet, as_they_are: Features, shrunk: Callable[[ImageSet, int], Features]
    ) -> Features:
        """For any of these images. All ranks call it, since `shrunk` sends the finer ones through the backbone."""
        if not (is_finer := self.is_finer(images)).any():
            return as_they_are
        of_shrunk = shrunk(images.subset(is_finer), self.pixels)

        def of(some: ImageSet) -> Tensor:
            rows, is_finer = as_they_are(some), self.is_finer(some)
            if is_finer.any():
                rows[torch.from_numpy(is_finer)] = of_shrunk(some.subset(is_finer))
            return rows

        return of
