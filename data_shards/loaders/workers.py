"""The loader for large sets without DALI: processes decode and crop, and the device does the rest."""

import mmap
import os
from collections.abc import Generator
from contextlib import closing

import torch
from torch import Tensor

from data_shards.loaders.crop import crop, pixels_of
from data_shards.loaders.render import render
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.processes import TASKS_AHEAD, map_in_order, usable_cores

_MOST_WORKERS = 14


def cores_per_rank() -> int:
    """This rank's share of the machine's cores."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def default_workers(device: torch.device) -> int:
    """Nearly all of the rank's cores beside a GPU, and a quarter of them where they also train."""
    cores = cores_per_rank()
    return min(_MOST_WORKERS, cores // 4 if device.type == "cpu" else max(1, cores - 2))


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views."""
    workers = default_workers(device) if workers is None else workers
    if schedule.length is not None:
        workers = min(workers, schedule.length - 1)
    # One slot for every batch under way, and one for the batch being rendered.
    slots = [_shared_crops(schedule) for _ in range(TASKS_AHEAD * workers + 1)]

    def fill_slot(number: int) -> tuple[int, dict[str, BatchPlan]]:
        plans, slot = schedule.plans(number), number % len(slots)
        for name, plan in plans.items():
            for i, row in enumerate(plan.rows.tolist()):
                pixels = pixels_of(schedule.streams[name].images.image(row))[None]
                for key, view in plan.views.items():
                    slots[slot][name, key][i] = crop(pixels, view.boxes[i], view.view.size)[0]
        return slot, plans

    with closing(map_in_order(fill_slot, schedule.numbers(), workers, lambda: torch.set_num_threads(1))) as filled:
        for slot, plans in filled:
            step = {}
            for name, plan in plans.items():
                crops = {key: slots[slot][name, key][: len(plan.rows)] for key in plan.views}
                views = {key: render(crops[key], view, device, dtype=dtype) for key, view in plan.views.items()}
                step[name] = plan, views
            yield step


def _shared_crops(schedule: Schedule) -> dict[tuple[str, str], Tensor]:
    """Room for one step's crops that forked workers share. It is not in /dev/shm, which containers keep tiny."""
    crops = {}
    for name, stream in schedule.streams.items():
        for key, view in stream.views.items():
            memory = mmap.mmap(-1, schedule.share(name) * view.size**2 * 3)
            crops[name, key] = torch.frombuffer(memory, dtype=torch.uint8).view(-1, view.size, view.size, 3)
    return crops
