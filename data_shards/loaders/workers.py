"""The loader for large sets without DALI: processes decode and crop, and the device does the rest."""

import mmap
import os
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data_shards.fork_server import ForkServer
from data_shards.image_set import ImageSet
from data_shards.loaders.crop import pixels_of
from data_shards.loaders.reduced import crop_reduced, least_size
from data_shards.loaders.render import render
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.transfer import pinned
from data_shards.processes import TASKS_AHEAD, has_joined_ranks, map_in_order, map_in_threads, usable_cores

_MOST_WORKERS = 14
_SECONDS_AN_IMAGE, _SECONDS_A_PIXEL = 4.7e-4, 7.3e-9
"""Of a server's core, from the feature benchmark's two sizes of photo."""
_LARGE_PHOTO = 2e6
"""Pixels."""
_SHORT_PASS = 2000
"""A pass over so few images is not worth waiting for the fork server to import torch."""
_SERVER = ForkServer(preload=__name__)

Filled = tuple[int, dict[str, BatchPlan]]


def cores_per_rank() -> int:
    """This rank's share of the machine's cores."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers(device: torch.device) -> int:
    """Nearly all of the rank's cores beside a GPU, and a quarter of them where they also train."""
    cores = cores_per_rank()
    return min(_MOST_WORKERS, cores // 4 if device.type == "cpu" else max(1, cores - 2))


def expected_rate(sets: Sequence[ImageSet], device: torch.device) -> float:
    """About how many of these images the default workers decode and crop in a second."""
    pixels = np.concatenate([images.sizes.prod(axis=1, dtype=np.int64) for images in sets]).mean()
    return default_workers(device) / (_SECONDS_AN_IMAGE + _SECONDS_A_PIXEL * pixels)


def prepare_workers(device: torch.device) -> None:
    """Starts the fork server early if it will be needed, so that the first batch need not wait for it."""
    if device.type == "cuda" and _needs_server(device):
        _SERVER.start()


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views."""
    # On a CPU, decoding large photos takes about as long as the network, so the two take turns on all its cores.
    takes_turns = workers is None and device.type == "cpu" and _has_large_photos(schedule)
    workers = 0 if takes_turns else default_workers(device) if workers is None else workers
    if schedule.length is not None:
        workers = min(workers, schedule.length - 1)
    # One slot for every batch under way, and one for the batch being rendered.
    count = TASKS_AHEAD * workers + 1
    with ExitStack() as stack:
        if takes_turns:
            slots = _Slots(schedule, count)
            filled = map_in_order(partial(slots.fill, threads=torch.get_num_threads()), schedule.numbers(), 0)
        elif not workers or not _needs_server(device):
            slots = _Slots(schedule, count)
            filled = map_in_order(slots.fill, schedule.numbers(), workers, lambda: torch.set_num_threads(1))
        elif _is_short(schedule) and not _SERVER.is_running:
            slots = _Slots(schedule, count)
            filled = map_in_threads(slots.fill, iter(schedule.numbers()), workers)
        else:
            memory = os.memfd_create("crops")
            stack.callback(os.close, memory)
            slots = _Slots(schedule, count, memory)
            set_up = partial(_set_up_in_server, _without_concepts(schedule), count)
            filled = _SERVER.map_in_order(set_up, memory, schedule.numbers(), workers)
        for slot, plans in stack.enter_context(closing(filled)):
            step = {}
            for name, plan in plans.items():
                crops = {key: slots.crops[name, key][slot, : len(plan.rows)] for key in plan.views}
                if device.type == "cuda":
                    crops = {key: pinned(own) for key, own in crops.items()}
                views = {key: render(crops[key], view, device, dtype=dtype) for key, view in plan.views.items()}
                step[name] = plan, views
            yield step


class _Slots:
    """Room for `count` steps' crops that the workers share. It is not in /dev/shm, which containers keep tiny."""

    def __init__(self, schedule: Schedule, count: int, descriptor: int | None = None) -> None:
        self._schedule, self._count = schedule, count
        shapes = {
            (name, key): torch.Size([count, schedule.share(name), view.size, view.size, 3])
            for name, stream in schedule.streams.items()
            for key, view in stream.views.items()
        }
        sizes = [shape.numel() for shape in shapes.values()]
        if descriptor is not None:
            os.ftruncate(descriptor, sum(sizes))
        memory = torch.frombuffer(mmap.mmap(-1 if descriptor is None else descriptor, sum(sizes)), dtype=torch.uint8)
        self.crops = {key: part.view(shapes[key]) for key, part in zip(shapes, memory.split(sizes), strict=True)}

    def fill(self, number: int, threads: int = 0) -> Filled:
        """`threads` only decode, since each that called torch would start threads of its own."""
        plans, slot = self._schedule.plans(number), number % self._count
        for name, plan in plans.items():
            if not plan.views:
                continue
            stream, rows = self._schedule.streams[name], plan.rows.tolist()
            decode = partial(stream.images.image, least_size=least_size(stream.views.values()))
            for i, image in enumerate(map_in_threads(decode, iter(rows), threads) if threads else map(decode, rows)):
                pixels, size = pixels_of(image), stream.images.sizes[rows[i]]
                for key, view in plan.views.items():
                    self.crops[name, key][slot, i] = crop_reduced(pixels, size, view.boxes[i], view.view)
        return slot, plans


def _has_large_photos(schedule: Schedule) -> bool:
    sets = [stream.images for stream in schedule.streams.values()]
    return any(images.sizes.prod(axis=1, dtype=np.int64).mean() >= _LARGE_PHOTO for images in sets)


def _needs_server(device: torch.device) -> bool:
    return sys.platform == "linux" and (device.type == "cuda" or has_joined_ranks())


def _is_short(schedule: Schedule) -> bool:
    return schedule.length is not None and schedule.length * sum(map(schedule.share, schedule.streams)) <= _SHORT_PASS


def _without_concepts(schedule: Schedule) -> Schedule:
    """Workers need none, and a large set's are slow to send."""
    streams = {
        name: replace(one, images=one.images.aligned_to(one.images.class_names, ()))
        for name, one in schedule.streams.items()
    }
    return replace(schedule, streams=streams)


def _set_up_in_server(schedule: Schedule, count: int, descriptor: int) -> Callable[[int], Filled]:
    torch.set_num_threads(1)
    return _Slots(schedule, count, descriptor).fill
