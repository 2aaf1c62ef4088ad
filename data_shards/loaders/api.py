"""Batches for training, evaluation and prediction, from whichever loader suits."""

import math
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from data_shards.errors import DataError, log
from data_shards.image_set import ImageSet
from data_shards.loaders import memory
from data_shards.loaders.batch import Batch, Stream
from data_shards.loaders.crop import crop, pixels_of
from data_shards.loaders.reduced import least_size as least_size
from data_shards.loaders.render import render
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.transfer import all_to_device, made_ahead
from data_shards.loaders.view_plan import plan_view
from data_shards.loaders.workers import expected_rate, prepare_workers
from data_shards.randomness import Draws
from data_shards.view import View

LOADERS = ("memory", "workers", "dali")
MEMORY_BUDGET = 900 * 10**6
Device = torch.device | str


def choose_loader(
    requested: str, sets: Iterable[ImageSet], image_size: int, device: Device, images_per_second: float = math.inf
) -> str:
    """Checks that the requested loader can serve these sets; for `auto`, picks one and logs why.

    `images_per_second` is about how many this rank will want.
    """
    loader = _choose(requested, sets, image_size, torch.device(device), images_per_second)
    if loader == "workers":
        prepare_workers(torch.device(device))
    return loader


def _choose(requested: str, sets: Iterable[ImageSet], image_size: int, device: torch.device, wanted: float) -> str:
    sets = [images for images in sets if len(images)]
    needed = sum(memory.bytes_needed(images, image_size) for images in sets)
    if requested != "auto":
        _check_available(requested)
        if requested == "memory" and needed > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            raise DataError(f"Decoded, the images need {needed / 2**30:,.0f} GiB of memory. Set loader to workers.")
        return requested

    kind = device.type
    # Large images are cropped one by one in the training process, which only a CPU has the time for.
    are_small = all(images.sizes.max() <= memory.SMALL_SIDE for images in sets)
    if needed <= MEMORY_BUDGET and (kind == "cpu" or are_small):
        choice, reason = "memory", f"the decoded images take {needed / 2**20:,.0f} MiB"
    elif kind == "cuda" and _are_large(sets, image_size):
        choice, reason = "workers", "they decode large photos at a reduced scale"
    elif kind == "cuda" and expected_rate(sets, device) >= wanted:
        choice, reason = "workers", "they keep up, and leave the GPU to the backbone"
    elif kind == "cuda" and _has_dali():
        choice, reason = "dali", "it decodes on the GPU"
    elif kind == "cuda":
        choice, reason = "workers", 'to decode on the GPU, run pip install ".[dali]"'
    else:
        choice, reason = "workers", "the images are too large to keep decoded"
    log.info("Using the %s loader: %s", choice, reason)
    return choice


def train_batches(
    streams: Mapping[str, Stream],
    *,
    loader: str,
    seed: int,
    start_step: int,
    rank: int = 0,
    world_size: int = 1,
    device: Device,
    workers: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Generator[dict[str, Batch], None, None]:
    """Endless batches, one of each stream for every step from `start_step` on. Close it to end its workers.

    A rank gets the rows `rank::world_size` of the step's global batch. `dtype` is that of the views.
    """
    for name, stream in streams.items():
        if not len(stream.images):
            raise DataError(f"The stream {name!r} has no images. Check its data.")
        if stream.batch_size < world_size:
            raise DataError(
                f"A batch of {stream.batch_size} for {name!r} leaves some of {world_size} ranks empty. Raise it."
            )
    _check_available(loader)
    schedule = Schedule(dict(streams), rank, world_size, seed, start_step)
    return _batches(schedule, loader, torch.device(device), workers, dtype)


def eval_batches(
    images: ImageSet,
    view: View | Mapping[str, View] | None,
    batch_size: int,
    *,
    loader: str = "workers",
    rank: int = 0,
    world_size: int = 1,
    device: Device,
    workers: int | None = None,
) -> Generator[Batch, None, None]:
    """One pass with the view named "eval", or these by name, in batches of at most `batch_size` a rank.

    All ranks get batches of the same number and sizes. Each sample is valid on exactly one of them.
    Without a view, nothing is decoded.
    """
    _check_available(loader)
    stream = Stream(images, batch_size * world_size, {"eval": view} if isinstance(view, View) else view or {})
    if not len(images):
        return
    schedule = Schedule({"eval": stream}, rank, world_size, length=-(-len(images) // stream.batch_size))
    with closing(_batches(schedule, loader, torch.device(device), workers)) as steps:
        for step in steps:
            yield step["eval"]


def eval_pixels(images: Sequence[Image.Image], view: View) -> Tensor:
    """The view of loose images, as `eval_batches` would give it: float32 [B, 3, S, S] on the CPU.

    Open them with `least_size([view])`, as the loaders do.
    """
    sizes = np.array([image.size for image in images], np.int32).reshape(-1, 2)
    plan = plan_view(view, sizes, Draws((0, "eval", "view", "eval"), np.arange(len(images))))
    crops = torch.empty((len(images), view.size, view.size, 3), dtype=torch.uint8)
    for i, image in enumerate(images):
        crops[i] = crop(pixels_of(image.convert("RGB"))[None], plan.boxes[i], view.size)[0]
    return render(crops, plan, torch.device("cpu"))


def _are_large(sets: list[ImageSet], image_size: int) -> bool:
    """Whether the usual image would be decoded at a quarter of its size or less, which DALI cannot do."""
    sides = np.concatenate([images.sizes.min(axis=1) for images in sets])
    return bool(np.median(sides) >= 4 * least_size([View(image_size)])[0])


def _has_dali() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def _check_available(loader: str) -> None:
    if loader not in LOADERS:
        raise DataError(f"There is no loader {loader!r}. Choose auto, {', '.join(LOADERS)}.")
    if loader == "dali" and not _has_dali():
        raise DataError('The dali loader needs NVIDIA DALI. Run pip install ".[dali]", or set loader to workers.')


def _batches(
    schedule: Schedule, loader: str, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, Batch], None, None]:
    if not any(stream.views for stream in schedule.streams.values()):
        loader = "memory"  # there is nothing to decode
    module = import_module(f"data_shards.loaders.{loader}")  # only now, as DALI is optional
    with closing(module.load_views(schedule, device, workers, dtype)) as drawn:
        steps = (
            {name: _batch(schedule.streams[name].images, plan, views, device) for name, (plan, views) in step.items()}
            for step in drawn
        )
        yield from made_ahead(steps, device) if device.type == "cuda" else steps


def _batch(images: ImageSet, plan: BatchPlan, views: dict[str, Tensor], device: torch.device) -> Batch:
    known = images.labels[plan.rows], images.concepts[plan.rows].astype(np.float32)
    labels, concepts, *others = all_to_device([*known, plan.rows, plan.valid, plan.random], device)
    return Batch(views, labels if images.class_names else None, concepts if images.concept_names else None, *others)
