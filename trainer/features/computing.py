"""The feature pass. Reading, decoding, uploading, the backbones, downloading and writing all go on at once."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet, View, eval_batches
from trainer.errors import TrainingError
from trainer.features.store import FeatureStore, image_keys
from trainer.models.backbones import Backbone
from trainer.models.compiling import Compiler, forward_operations
from trainer.models.cpu_products import quick_products

TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# Images a rank. A CPU is quickest on batches that stay in its cache.
BATCH = {"cpu": 8, "cuda": 256}
_BATCHES_IN_A_CHUNK = 32
_CHUNKS_UNDER_WAY = 2
_FEWEST_TO_COMPILE = 2000
OPERATIONS_THAT_REPAY_COMPILING = 1e16
"""A minute and a half of an H100's eager passes."""


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    # Without these instructions bfloat16 is emulated, and several times slower than float32.
    return "bf16" if torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported() else "fp32"


@dataclass(frozen=True)
class FeaturePass:
    """How missing features are computed."""

    device: torch.device
    precision: str = "auto"
    """auto is the fastest, and accepts stored features of any precision; fp32 accepts no other."""
    loader: str = "workers"
    workers: int | None = None
    across_ranks: bool = False
    """All ranks take part. Their machines need not share a disk."""
    title: str = "backbone"
    """What to call the network in a message."""
    compile: bool | str = "auto"
    companion: tuple[Backbone, View] | None = None
    """A backbone that will want the same images later, and takes them while they are decoded."""

    @property
    def arithmetic(self) -> str:
        return fastest_precision(self.device) if self.precision == "auto" else self.precision


@dataclass(frozen=True)
class EnlargedView(View):
    """A view with less detail than the backbone could take."""

    enlarged: int = 224
    """The side that the backbone gets."""


@dataclass(frozen=True)
class Extractor:
    backbone: Backbone
    view: View
    store: FeatureStore

    @property
    def side(self) -> int:
        return self.view.enlarged if isinstance(self.view, EnlargedView) else self.view.size

    def input(self, pixels: Tensor) -> Tensor:
        return pixels if self.side == self.view.size else F.interpolate(pixels, self.side, mode="bilinear")


def compute_features(
    extractors: Sequence[Extractor], images: ImageSet, how: FeaturePass, advance: Callable[[int], None]
) -> float:
    """Adds every image's features to each extractor's store. Returns the seconds that it took."""
    began, dtype, keys = time.perf_counter(), TYPES[how.arithmetic], image_keys(images)
    names = {extractor.view: f"view {number}" for number, extractor in enumerate(extractors)}
    batches = eval_batches(
        images,
        {name: view for view, name in names.items()},
        BATCH.get(how.device.type, BATCH["cpu"]),
        loader=how.loader,
        device=how.device,
        workers=how.workers,
    )

    def write(start: int, chunks: list[Tensor], arrived: torch.cuda.Event | None) -> None:
        if arrived:
            arrived.synchronize()
        for extractor, features in zip(extractors, chunks, strict=True):
            if not (finite := np.isfinite(features.numpy()).all(1)).all():
                name = images.name(start + int(finite.argmin()))
                raise TrainingError(f"The backbone's features of {name} are not finite. Try --precision fp32.")
            extractor.store.add(keys[start : start + len(features)], features, how.arithmetic)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.closing(batches))
        writer = stack.enter_context(ThreadPoolExecutor(1, thread_name_prefix="features"))
        for extractor in extractors:
            stack.callback(extractor.backbone.train, extractor.backbone.training)
            extractor.backbone.eval()
        pooled = pooling([(one.backbone, one.side) for one in extractors], len(images), how)
        writes: deque[Future[None]] = deque()
        done, written, parts = 0, 0, []
        for batch in batches:
            with torch.no_grad(), torch.autocast(how.device.type, dtype, enabled=dtype is not None):
                outputs = (pooled(one.backbone, one.input(batch.views[names[one.view]])) for one in extractors)
                parts.append(
                    [features.to(torch.float32, copy=True) for features in outputs]
                )  # not a view of all tokens
            done += len(batch)
            advance(len(batch))
            if len(parts) == _BATCHES_IN_A_CHUNK or done == len(images):
                chunks = [
                    torch.cat(own).to("cpu", non_blocking=how.device.type == "cuda") for own in zip(*parts, strict=True)
                ]
                arrived = torch.cuda.current_stream(how.device).record_event() if how.device.type == "cuda" else None
                writes.append(writer.submit(write, written, chunks, arrived))
                written, parts = done, []
            while writes and (writes[0].done() or len(writes) > _CHUNKS_UNDER_WAY or done == len(images)):
                writes.popleft().result()
    return time.perf_counter() - began


def pooling(
    backbones: Sequence[tuple[Backbone, int]], count: int, how: FeaturePass
) -> Callable[[Backbone, Tensor], Tensor]:
    """`Backbone.pooled`, compiled if `count` images repay that. Each backbone comes with its images' side."""

    def eagerly(backbone: Backbone, pixels: Tensor) -> Tensor:
        with quick_products(how.device):
            return backbone.pooled(pixels)

    return Compiler().pooled if compiles(backbones, count, how) else eagerly


def compiles(backbones: Sequence[tuple[Backbone, int]], count: int, how: FeaturePass) -> bool:
    if how.device.type != "cuda" or how.compile != "auto":
        return how.compile is True
    if count < _FEWEST_TO_COMPILE:  # counting the operations takes a pass of its own
        return False
    return (
        count * sum(forward_operations(*one) for one in backbones) / len(backbones) >= OPERATIONS_THAT_REPAY_COMPILING
    )
