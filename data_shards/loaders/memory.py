"""The loader for small sets: each image is decoded on first use and kept."""

from collections.abc import Callable, Generator
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from data_shards.image_set import ImageSet
from data_shards.loaders.crop import crop, crop_small, pixels_of
from data_shards.loaders.reduced import crop_reduced, least_size
from data_shards.loaders.render import render, to_device
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.view_plan import ViewPlan
from data_shards.view import View

SMALL_SIDE = 64
Size = tuple[int, int]


def bytes_needed(images: ImageSet, image_size: int) -> int:
    """The memory that a set's pixels and one fixed crop of each take, once all have been seen."""
    return 3 * (int(images.sizes.prod(axis=1, dtype=np.int64).sum()) + len(images) * image_size**2)


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views. It needs no workers."""
    for number in schedule.numbers():
        step: dict[str, tuple[BatchPlan, dict[str, Tensor]]] = {}
        for name, plan in schedule.plans(number).items():
            if not plan.views:
                step[name] = plan, {}
                continue
            images, least = schedule.streams[name].images, least_size(schedule.streams[name].views.values())
            by_scale = _KEPT.setdefault(images, {})
            if least not in by_scale:
                is_reduced = (images.sizes.min(axis=1) >= 2 * least[0]).any()
                scale = least if is_reduced else None
                by_scale[least] = by_scale.get(scale) or by_scale.setdefault(scale, _KeptPixels(images, scale))
            kept = by_scale[least]
            crops = {key: kept.crops(images, plan.rows, view, device) for key, view in plan.views.items()}
            step[name] = plan, {key: render(crops[key], view, device, dtype=dtype) for key, view in plan.views.items()}
        yield step


class _Stack:
    """Images of one size, filled in as they are asked for. Untouched rows take no memory."""

    def __init__(self, count: int, width: int, height: int) -> None:
        self.pixels = np.empty((count, height, width, 3), np.uint8)
        self.filled = np.zeros(count, bool)

    def take(self, rows: np.ndarray, make: Callable[[np.ndarray], Tensor]) -> Tensor:
        """`make` is given the places in `rows` that are new."""
        if (new := np.flatnonzero(~self.filled[rows])).size:
            self.pixels[rows[new]] = make(new).numpy()
            self.filled[rows[new]] = True
        return torch.from_numpy(self.pixels[rows])


class _KeptPixels:
    """The decoded pixels of one set. It holds no reference to the set, so it goes when the set does."""

    def __init__(self, images: ImageSet, least: Size | None) -> None:
        self.least, sizes = least, images.sizes
        are_small_and_alike = sizes.max() <= SMALL_SIDE and (sizes == sizes[0]).all()
        self.small = _Stack(len(images), *sizes[0]) if are_small_and_alike else None
        self.large: dict[int, Tensor] = {}
        self.fixed_crops: dict[tuple[int, float, bool], _Stack] = {}

    def crops(self, images: ImageSet, rows: np.ndarray, plan: ViewPlan, device: torch.device) -> Tensor:
        view = plan.view
        if view.has_fixed_crop:
            key = (view.size, view.crop_fraction, view.squash)
            if key not in self.fixed_crops:
                self.fixed_crops[key] = _Stack(len(images), view.size, view.size)
            return self.fixed_crops[key].take(rows, lambda new: self._crop(images, rows[new], plan.boxes[new], view))
        if self.small is None:
            return self._crop(images, rows, plan.boxes, view, keep=True)
        with torch.autocast(device.type, enabled=False):
            return crop_small(to_device(self._small(images, rows), device), to_device(plan.boxes, device), view.size)

    def _small(self, images: ImageSet, rows: np.ndarray) -> Tensor:
        assert self.small is not None
        shape = self.small.pixels.shape[1:]

        def decode(new: np.ndarray) -> Tensor:
            data = bytearray().join(images.image(row).tobytes() for row in rows[new].tolist())
            return torch.frombuffer(data, dtype=torch.uint8).view(-1, *shape)

        return self.small.take(rows, decode)

    def _crop(self, images: ImageSet, rows: np.ndarray, boxes: np.ndarray, view: View, keep: bool = False) -> Tensor:
        if self.small is not None:  # a fixed crop of images of one size is one box
            return crop(self._small(images, rows), boxes[0], view.size)
        crops = torch.empty((len(rows), view.size, view.size, 3), dtype=torch.uint8)
        for i, row in enumerate(rows.tolist()):
            pixels = self.large[row] if row in self.large else pixels_of(images.image(row, least_size=self.least))
            if keep:
                self.large[row] = pixels
            crops[i] = crop_reduced(pixels, images.sizes[row], boxes[i], view)
        return crops


_KEPT: WeakKeyDictionary[ImageSet, dict[Size | None, _KeptPixels]] = WeakKeyDictionary()
