"""The DALI loader: decoding and cropping in one graph, on a GPU or on the CPU."""

from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from multiprocessing import resource_tracker
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from data_shards.loaders.dali_feed import Feed
from data_shards.loaders.render import render
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.workers import cores_per_rank, default_workers
from data_shards.processes import job_signals_held, map_in_threads

_BATCHES_AHEAD = 2
_MOST_READERS = 2
_MOST_THREADS = 8

Node = Any


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views. `workers` processes read for each stream."""
    readers = min(_MOST_READERS, default_workers(device)) if workers is None else workers
    if schedule.length is not None:  # starting processes would take longer than many an evaluation
        readers = 0
    pipelines: dict[str, Pipeline] = {}
    in_use: deque[tuple[torch.cuda.Event, dict[str, Tensor]]] = deque()
    with ExitStack() as stack:
        stack.callback(pipelines.clear)  # DALI has no close: a pipeline stops when its last reference goes
        stack.callback(lambda: in_use[-1][0].synchronize() if in_use else None)
        for name, stream in schedule.streams.items():
            if stream.views:
                pipelines[name] = _start(Feed(schedule, name), device, readers, stack)
        for number in schedule.numbers():
            step = {}
            for name, plan in schedule.plans(number).items():
                try:
                    outputs = pipelines[name].run() if plan.views else ()
                except Exception:
                    _name_the_bad_image(schedule, name, number)
                    raise
                # DLPack hands over the memory without a copy, and orders it on torch's current stream.
                crops = {key: torch.from_dlpack(out.as_tensor()) for key, out in zip(plan.views, outputs, strict=True)}
                views = {key: render(crops[key], view, device, dtype=dtype) for key, view in plan.views.items()}
                step[name] = plan, views
                if device.type == "cuda":  # DALI reuses the crops' memory once they are dropped, read or not
                    while in_use and in_use[0][0].query():
                        in_use.popleft()
                    in_use.append((torch.cuda.current_stream(device).record_event(), crops))
            yield step


def _start(feed: Feed, device: torch.device, readers: int, stack: ExitStack) -> Pipeline:
    schedule, on_gpu = feed.schedule, device.type == "cuda"
    pipeline = Pipeline(
        batch_size=schedule.share(feed.stream),
        num_threads=min(_MOST_THREADS, max(1, cores_per_rank() // len(schedule.streams))),
        device_id=(torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None,
        prefetch_queue_depth=_BATCHES_AHEAD,
        exec_dynamic=True,
        py_num_workers=max(1, readers),
        py_start_method="spawn",  # DALI refuses to fork once CUDA is in use
    )
    with pipeline:
        if readers:
            encoded, table = fn.external_source(feed, 2, batch=True, parallel=True, prefetch_queue_depth=2 * readers)
        else:
            batches = stack.enter_context(closing(map_in_threads(feed, iter(schedule.numbers()), _MOST_READERS)))
            encoded, table = fn.external_source(batches, 2, batch=True)
        pipeline.set_outputs(*_graph(encoded, table, schedule.plan(feed.stream, 0), on_gpu))
    if readers:
        resource_tracker.ensure_running()  # its start would unblock the signals
        with job_signals_held():
            pipeline.start_py_workers()
    pipeline.build()
    return pipeline


def _graph(encoded: Node, table: Node, example: BatchPlan, on_gpu: bool) -> list[Node]:
    """One output of uint8 crops for each view of `example`. A row of the table holds the views' boxes."""
    image = fn.decoders.image(
        encoded,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # packing has done that
        jpeg_fancy_upsampling=True,  # as libjpeg does, so that all loaders decode alike
    )
    boxes, outputs = fn.cast(table, dtype=types.INT32), []
    for number, plan in enumerate(example.views.values()):
        corner, extent = boxes[4 * number : 4 * number + 2], boxes[4 * number + 2 : 4 * number + 4]
        box = fn.slice(image, start=corner, shape=extent, axis_names="WH")
        outputs.append(fn.resize(box, size=[plan.view.size] * 2, interp_type=types.INTERP_LINEAR, antialias=True))
    return outputs


def _name_the_bad_image(schedule: Schedule, stream: str, number: int) -> None:
    """DALI does not say which sample failed. Raises DataError if one of those under way cannot be decoded."""
    for ahead in range(2 * _BATCHES_AHEAD):
        for row in schedule.plan(stream, number + ahead).rows.tolist():
            schedule.streams[stream].images.image(row)
