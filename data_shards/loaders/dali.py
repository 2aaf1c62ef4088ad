"""The DALI loader: decoding and cropping in one graph, on a GPU or on the CPU.

It is fed encoded images and crop boxes. DALI's own reader and random operators keep state, which would rule out exact
resume and a change of world size.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from data_shards.loaders.render import render
from data_shards.loaders.schedule import BatchPlan, Schedule
from data_shards.loaders.workers import cores_per_rank
from data_shards.processes import map_in_threads

_BATCHES_AHEAD = 2
_READERS = 2
_HARDWARE_SHARE = 0.9
"""Of the JPEGs, for the GPU's own decoders, which take nothing from the cores that train."""
PIXELS_AT_ONCE = 64 * 10**6
"""A batch of larger images is decoded in parts, each of which takes three times this many bytes."""

Node = Any


def load_views(
    schedule: Schedule, device: torch.device, workers: int | None, dtype: torch.dtype = torch.float32
) -> Generator[dict[str, tuple[BatchPlan, dict[str, Tensor]]], None, None]:
    """Yields each stream's plan and finished views. `workers` threads read for each stream."""
    with ExitStack() as stack:
        decoders = {
            name: stack.enter_context(closing(_Decoder(schedule, name, device, workers or _READERS)))
            for name, stream in schedule.streams.items()
            if stream.views
        }
        for number in schedule.numbers():
            step = {}
            for name in schedule.streams:
                plan, crops = decoders[name].take() if name in decoders else (schedule.plan(name, number), {})
                views = {key: render(crops[key], view, device, dtype=dtype) for key, view in plan.views.items()}
                step[name] = plan, views
            yield step


class _Decoder:
    """One stream's pipeline."""

    def __init__(self, schedule: Schedule, stream: str, device: torch.device, readers: int) -> None:
        self._schedule, self._stream, self._device = schedule, stream, device
        self._images = schedule.streams[stream].images
        self._read = map_in_threads(self._read_batch, iter(schedule.numbers()), readers)
        self._fed: deque[tuple[BatchPlan, int]] = deque()
        self._in_use: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()
        on_gpu, share = device.type == "cuda", schedule.share(stream)
        self._pipeline = Pipeline(
            batch_size=share,
            num_threads=max(1, (cores_per_rank() - 2) // len(schedule.streams)),
            device_id=(torch.cuda.current_device() if device.index is None else device.index) if on_gpu else None,
            prefetch_queue_depth=_BATCHES_AHEAD,
            exec_dynamic=True,
        )
        with self._pipeline:
            encoded, table = fn.external_source(self._parts(), 2, batch=True)
            usual_size = self._images.sizes.max(0).clip(max=math.isqrt(PIXELS_AT_ONCE // share)).tolist()
            self._pipeline.set_outputs(*_graph(encoded, table, schedule.plan(stream, 0), on_gpu, usual_size))
        self._pipeline.build()

    def take(self) -> tuple[BatchPlan, dict[str, Tensor]]:
        """The next batch's plan, and its uint8 crops for each view."""
        parts = [self._run()]
        plan, count = self._fed[0]
        parts += [self._run() for _ in range(count - 1)]
        self._fed.popleft()
        crops = parts[0] if count == 1 else [torch.cat(pieces) for pieces in zip(*parts, strict=True)]
        return plan, dict(zip(plan.views, crops, strict=True))

    def close(self) -> None:
        del self._pipeline  # DALI has no close: a pipeline stops when its last reference goes
        self._read.close()

    def _run(self) -> list[Tensor]:
        try:
            outputs = self._pipeline.run()
        except RuntimeError:
            for plan, _ in self._fed:  # DALI does not say which image failed, and Pillow does
                for row in plan.rows.tolist():
                    self._images.image(row)
            raise
        # DLPack hands over the memory without a copy, and orders it on torch's current stream.
        crops = [torch.from_dlpack(output.as_tensor()) for output in outputs]
        if self._device.type != "cuda":
            return crops
        # DALI reuses that memory once it is dropped, read or not.
        own = [tensor.clone() for tensor in crops]
        while self._in_use and self._in_use[0][0].query():
            self._in_use.popleft()
        self._in_use.append((torch.cuda.current_stream(self._device).record_event(), crops))
        return own

    def _read_batch(self, number: int) -> tuple[BatchPlan, list[np.ndarray]]:
        plan = self._schedule.plan(self._stream, number)
        return plan, [np.frombuffer(self._images.read(row), np.uint8) for row in plan.rows.tolist()]

    def _parts(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        for plan, encoded in self._read:
            # One array, as DALI spends time for every sample of every array.
            boxes = np.concatenate([view.boxes for view in plan.views.values()], axis=1, dtype=np.float32)
            parts = _cut(self._images.sizes[plan.rows].prod(axis=1, dtype=np.int64))
            self._fed.append((plan, len(parts)))
            yield from ((encoded[part], boxes[part]) for part in parts)


def _cut(pixels: np.ndarray) -> list[slice]:
    """Runs of images that pass PIXELS_AT_ONCE by at most one image."""
    _, starts = np.unique((pixels.cumsum() - pixels) // PIXELS_AT_ONCE, return_index=True)
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(pixels)], strict=True)]


def _graph(encoded: Node, table: Node, example: BatchPlan, on_gpu: bool, usual_size: list[int]) -> list[Node]:
    """One output of uint8 crops for each view of `example`. A row of the table holds the views' boxes."""
    image = fn.decoders.image(
        encoded,
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        adjust_orientation=False,  # packing has done that
        jpeg_fancy_upsampling=True,  # as libjpeg does, so that all loaders decode alike
        affine=False,  # or the threads of all streams and ranks would be tied to the same few cores
        hw_decoder_load=_HARDWARE_SHARE,
        preallocate_width_hint=usual_size[0],
        preallocate_height_hint=usual_size[1],
    )
    boxes, outputs = fn.cast(table, dtype=types.INT32), []
    for number, plan in enumerate(example.views.values()):
        corner, extent = boxes[4 * number : 4 * number + 2], boxes[4 * number + 2 : 4 * number + 4]
        box = fn.slice(image, start=corner, shape=extent, axis_names="WH")
        outputs.append(fn.resize(box, size=[plan.view.size] * 2, interp_type=types.INTERP_LINEAR, antialias=True))
    return outputs
