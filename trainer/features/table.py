"""Brings a run's features onto its device, from the store or through the backbone."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from data_shards import Batch, ImageSet, View, eval_batches
from data_shards.loaders.render import to_device
from trainer.collectives import from_first_rank, gather_rows, rank, world_size
from trainer.errors import TrainingError
from trainer.features.store import FeatureStore, image_keys
from trainer.models.backbones import Backbone
from trainer.progress import progress

_log = logging.getLogger(__name__)
TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# Images a rank. A CPU is quickest on batches that stay in its cache.
BATCH = {"cpu": 8, "cuda": 256}
_BATCHES_IN_A_CHUNK = 32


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
    """All ranks take part. Only the first reads and writes the store, so the nodes need not share a disk."""
    title: str = "backbone"
    """What to call the network in a message."""


class FeatureTable:
    """The features of some sets of images, with one row for each distinct image."""

    def __init__(self, backbone: Backbone, view: View, sets: Iterable[ImageSet], how: FeaturePass) -> None:
        self._backbone, self._view, self._how = backbone, view, how
        self._rank, self._ranks = (rank(), world_size()) if how.across_ranks else (0, 1)
        self.precision = fastest_precision(how.device) if how.precision == "auto" else how.precision
        sets = list(sets)
        self._keys = np.unique(np.concatenate([image_keys(images) for images in sets]))
        self._store = FeatureStore(backbone, view) if self._rank == 0 else None
        if self._store:
            self.values, found = self._store.read(self._keys, only_float32=how.precision == "fp32")
        else:
            self.values, found = torch.empty(len(self._keys), backbone.width), np.empty(0, bool)
        missing = ~(from_first_rank(found) if self._ranks > 1 else found)
        self.computed, self.seconds = int(missing.sum()), 0.0
        if self.computed:
            self._compute(self._lacking(sets, missing))
        self.values = self.values.to(how.device)
        if self._ranks > 1:
            dist.broadcast(self.values, 0)

    def __len__(self) -> int:
        return len(self._keys)

    def rows_of(self, images: ImageSet) -> np.ndarray:
        return np.searchsorted(self._keys, image_keys(images))

    def of(self, images: ImageSet) -> Tensor:
        """[N, width], as a copy."""
        return self.values[to_device(self.rows_of(images), self.values.device)]

    def batches(self, images: ImageSet, batch_size: int, across_ranks: bool = False) -> Iterator[Batch]:
        """As `eval_batches` gives them, with features in place of pixels."""
        device, rows = self.values.device, to_device(self.rows_of(images), self.values.device)
        place = {"rank": rank(), "world_size": world_size()} if across_ranks else {}
        for batch in eval_batches(images, None, batch_size, device=device, loader="memory", **place):
            yield dataclasses.replace(batch, views={"eval": self.values[rows[batch.index]]})

    def _lacking(self, sets: list[ImageSet], missing: np.ndarray) -> ImageSet:
        """Each missing image once, as one set, so that a loader starts only once."""
        parts = []
        for images in sets:
            rows, first = np.unique(self.rows_of(images), return_index=True)
            parts.append(images.without_labels().subset(np.sort(first[missing[rows]])))
            missing[rows] = False
        return ImageSet.joined([part for part in parts if len(part)])

    def _compute(self, images: ImageSet) -> None:
        if self._store:
            _log.info("%s of %s images go through the %s, once.", f"{len(images):,}", f"{len(self):,}", self._how.title)
        keys, rows, began = image_keys(images), self.rows_of(images), time.perf_counter()
        was_training = self._backbone.training
        with contextlib.closing(self._chunks(images, self._backbone.eval())) as chunks:
            for places, features in chunks:
                if not (finite := features.isfinite().all(1)).all():
                    name = images.name(int(places[~finite.numpy()][0]))
                    raise TrainingError(f"The backbone's features of {name} are not finite. Try --precision fp32.")
                if self._store:
                    self._store.add(keys[places], features, self.precision)
                    self.values[rows[places]] = features
        self._backbone.train(was_training)
        self.seconds = time.perf_counter() - began

    def _chunks(self, images: ImageSet, backbone: Backbone) -> Generator[tuple[np.ndarray, Tensor], None, None]:
        """Places in `images` and their features, on the host. A GPU is waited for only once a chunk."""
        how, dtype = self._how, TYPES[self.precision]
        gather = gather_rows if self._ranks > 1 else lambda rows: rows
        batches = eval_batches(
            images,
            self._view,
            BATCH.get(how.device.type, BATCH["cpu"]),
            loader=how.loader,
            rank=self._rank,
            world_size=self._ranks,
            device=how.device,
            workers=how.workers,
        )
        places, features, left = [], [], len(images)
        with contextlib.closing(batches), progress("features", len(images), shown=self._rank == 0) as advance:
            for batch in batches:
                with torch.no_grad(), torch.autocast(how.device.type, dtype, enabled=dtype is not None):
                    features.append(backbone.pooled(batch.views["eval"]).to(torch.float32, copy=True))
                places.append(torch.where(batch.valid, batch.index, -1))
                left -= len(batch) * self._ranks
                advance(len(batch) * self._ranks)
                if len(places) == _BATCHES_IN_A_CHUNK or left <= 0:
                    index, values = (gather(torch.cat(parts)).cpu() for parts in (places, features))
                    yield index[index >= 0].numpy(), values[index >= 0]
                    places, features = [], []
