"""The DALI loader: decoding and the views up to the blur in one graph, on a GPU or on the CPU."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from multiprocessing import resource_tracker
from typing import Any

import torch
from nvidia.dali import Pipeline, fn, math, types
from torch import Tensor

from data_shards.loaders.dali_feed import Feed, parameters
from data_shards.loaders.render import finish
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.workers import cores_per_rank, default_workers
from data_shards.processes import job_signals_held, map_in_threads

_BATCHES_AHEAD = 2
_MOST_READERS = 2
_MOST_THREADS = 8

Node = Any


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views. `workers` processes read for each stream."""
    readers = min(_MOST_READERS, default_workers(device)) if workers is None else workers
    if schedule.length is not None:  # starting processes would take longer than many an evaluation
        readers = 0
    pipelines: dict[str, Pipeline] = {}
    with ExitStack() as stack:
        stack.callback(pipelines.clear)  # DALI has no close: a pipeline stops when its last reference goes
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
                drawn = (torch.from_dlpack(output.as_tensor()).to(device) for output in outputs)
                views = map(finish, drawn, plan.views.values())
                step[name] = plan, dict(zip(plan.views, views, strict=True))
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
    """One output for each view. `example` shows which parameters each view takes from the table."""
    image = fn.decoders.image(
        encoded,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # packing has done that
        jpeg_fancy_upsampling=True,  # as libjpeg does, so that all loaders decode alike
    )
    outputs, start = [], 0
    for plan in example.views.values():
        values = {}
        for name, column in parameters(plan).items():
            width = column.shape[1]
            values[name] = table[start] if width == 1 else table[start : start + width]
            start += width
        outputs.append(_view(image, values, plan.view.size))
    return outputs


def _view(image: Node, values: dict[str, Node], size: int) -> Node:
    def whole(name: str) -> Node:
        return fn.cast(values[name], dtype=types.INT32)

    pixels = fn.slice(image, start=whole("corner"), shape=whole("extent"), axis_names="WH")
    pixels = fn.resize(pixels, size=[size, size], interp_type=types.INTERP_LINEAR, antialias=True)
    pixels = fn.crop_mirror_normalize(
        pixels, mirror=whole("flip") if "flip" in values else 0, std=255.0, dtype=types.FLOAT, output_layout="HWC"
    )
    if "warp" in values:  # without a fill value, the border is repeated
        matrix = fn.reshape(values["warp"], shape=[2, 3])
        pixels = fn.warp_affine(pixels, matrix=matrix, inverse_map=True, interp_type=types.INTERP_LINEAR)
    if "matrix" in values:
        bright = math.min(pixels * values["gain"], 1.0)
        lift = fn.reductions.sum(fn.reductions.mean(bright, axes=[0, 1]) * values["lift"])
        pixels = math.clamp(fn.coord_transform(bright, M=fn.reshape(values["matrix"], shape=[3, 3])) + lift, 0.0, 1.0)
    if "sigma" in values:
        pixels = fn.gaussian_blur(pixels, sigma=values["sigma"])
    return math.clamp(pixels, 0.0, 1.0) if "warp" in values or "sigma" in values else pixels


def _name_the_bad_image(schedule: Schedule, stream: str, number: int) -> None:
    """DALI does not say which sample failed. Raises DataError if one of those under way cannot be decoded."""
    for ahead in range(2 * _BATCHES_AHEAD):
        for row in schedule.plan(stream, number + ahead).rows.tolist():
            schedule.streams[stream].images.image(row)
