"""Large JPEGs are decoded at a half, a quarter or an eighth of their size, where their views lose nothing by it."""

import math
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from data_shards.loaders.crop import crop
from data_shards.loaders.view_plan import plan_view
from data_shards.randomness import Draws
from data_shards.view import View

_OVERSAMPLING = 1.5
"""The decoder only averages squares. With this much left to resize, a view changes less than by a pixel's shift."""
_SMALLEST = 256
"""Smaller images decode quickly as they are."""


def least_size(views: Iterable[View]) -> tuple[int, int]:
    """The width and height that an image must keep for these views."""
    side = math.ceil(_OVERSAMPLING * max(view.size / _smallest_side(view) for view in views))
    return (max(side, _SMALLEST),) * 2


def crop_reduced(pixels: Tensor, full_size: np.ndarray, box: np.ndarray, view: View) -> Tensor:
    """One image's crop. `box` lies in the whole image, and uint8 [H, W, 3] `pixels` may be a reduced one."""
    size = np.array([pixels.shape[1], pixels.shape[0]])
    if size[0] != full_size[0] and view.has_fixed_crop:  # as for a loose file, whose full size is not known
        box = plan_view(view, size[None], Draws((), np.arange(1))).boxes[0]
    elif size[0] != full_size[0]:
        start, end = (np.rint(corner * size / full_size).astype(np.int64) for corner in (box[:2], box[:2] + box[2:]))
        box = np.concatenate([start, end - start])
    return crop(pixels[None], box, view.size)[0]


def _smallest_side(view: View) -> float:
    """Of any crop, as a share of the image's shorter side."""
    if view.scale is None:
        return view.crop_fraction
    return math.sqrt(view.scale[0] * min(view.ratio[0], 1 / view.ratio[1]))
