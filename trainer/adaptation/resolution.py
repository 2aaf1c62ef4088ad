"""Shows both domains at the resolution of the coarser one, since detail that only one has is a shift of its own."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from data_shards import ImageSet, View
from trainer.adaptation.labelled import Features

_FINER = 1.5
"""An image counts as finer from this many times the pixels along a side."""


class Resolution(NamedTuple):
    pixels: int
    """Along the side of the view of the coarser domain's median image."""
    view: View

    @classmethod
    def shared_by(cls, source: ImageSet, target: ImageSet, view: View) -> Self | None:
        """None if this view shows about as much detail in both."""
        coarser, finer = sorted(min(view.size, math.ceil(np.median(_sides(own, view)))) for own in (source, target))
        return cls(coarser, view) if finer >= _FINER * coarser else None

    def is_finer(self, images: ImageSet) -> np.ndarray:
        return _sides(images, self.view) >= _FINER * self.pixels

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


def _sides(images: ImageSet, view: View) -> np.ndarray:
    """How many of each image's pixels lie along its view's side. A squashed one counts by the side that has more."""
    return (images.sizes.max(1) if view.squash else images.sizes.min(1)) * view.crop_fraction
