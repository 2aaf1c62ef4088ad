"""A run's features, from the store or through the backbone. A large table stays on the disk."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from data_shards import Batch, ImageSet, View, eval_batches
from data_shards.loaders.render import to_device
from data_shards.progress import progress
from trainer.collectives import from_first_rank, rank, world_size
from trainer.errors import TrainingError
from trainer.features.computing import Extractor, compute_features
from trainer.features.computing import FeaturePass as FeaturePass
from trainer.features.store import FeatureStore, Places, image_keys
from trainer.models.backbones import Backbone

_log = logging.getLogger(__name__)
LARGEST_HELD = 256 * 2**20
"""Bytes. A table up to this size is kept on the device; of a larger one, only the rows that are asked for are read."""
_ROWS_IN_A_MESSAGE = 8192


class FeatureTable:
    """The features of some sets of images, with one row for each distinct image.

    With `how.across_ranks`, all ranks make it together. After that any rank may read any row by itself.
    """

    def __init__(self, backbone: Backbone, view: View, sets: Iterable[ImageSet], how: FeaturePass) -> None:
        self._how, self._store, self.precision = how, FeatureStore(backbone, view), how.arithmetic
        self._rank, self._ranks = (rank(), world_size()) if how.across_ranks else (0, 1)
        sets = list(sets)
        self._keys = np.unique(np.concatenate([image_keys(images) for images in sets]))
        checks = self._ranks == 1 or os.environ.get("LOCAL_RANK", "0") == "0"  # once on each machine
        self._places = self._find(verify=True) if checks else None
        self._meet()
        missing = ~self._places.found if self._places else None
        missing = from_first_rank(missing) if self._ranks > 1 else missing
        assert missing is not None
        self.computed, self.seconds = int(missing.sum()), 0.0
        if self.computed:
            self._compute(Extractor(backbone, view, self._store), self._lacking(sets, missing))
            self._meet()
        if self.computed or not checks:
            self._places = self._find()
        if self._ranks > 1:
            self._share_between_disks()
        is_small = len(self) * self._store.width * 4 <= LARGEST_HELD
        self._held = self._read(np.arange(len(self))).to(how.device) if is_small else None

    def __len__(self) -> int:
        return len(self._keys)

    def rows_of(self, images: ImageSet) -> np.ndarray:
        return np.searchsorted(self._keys, image_keys(images))

    def has(self, images: ImageSet) -> np.ndarray:
        return self._keys[self.rows_of(images).clip(max=len(self) - 1)] == image_keys(images)

    def take(self, rows: np.ndarray) -> Tensor:
        """These rows, on the device, as a copy."""
        device = self._how.device
        return to_device(self._read(rows), device) if self._held is None else self._held[to_device(rows, device)]

    def of(self, images: ImageSet) -> Tensor:
        """[N, width], on the device. Of a large set, ask for a `subset` at a time."""
        return self.take(self.rows_of(images))

    def batches(self, images: ImageSet, batch_size: int, across_ranks: bool = False) -> Iterator[Batch]:
        """As `eval_batches` gives them, with features in place of pixels."""
        rows, place = self.rows_of(images), {"rank": rank(), "world_size": world_size()} if across_ranks else {}
        for batch in eval_batches(images, None, batch_size, device="cpu", loader="memory", **place):
            views = {"eval": self.take(rows[batch.index.numpy()])}
            yield dataclasses.replace(batch.map(lambda values: to_device(values, self._how.device)), views=views)

    def _find(self, verify: bool = False) -> Places:
        return self._store.find(self._keys, only_float32=self._how.precision == "fp32", verify=verify)

    def _read(self, rows: np.ndarray) -> Tensor:
        assert self._places is not None
        return self._places.read(rows)

    def _meet(self) -> None:
        if self._ranks > 1:
            dist.barrier()

    def _lacking(self, sets: list[ImageSet], missing: np.ndarray) -> ImageSet:
        """Each missing image once, as one set, so that a loader starts only once."""
        parts = []
        for images in sets:
            rows, first = np.unique(self.rows_of(images), return_index=True)
            parts.append(images.without_labels().subset(np.sort(first[missing[rows]])))
            missing[rows] = False
        return ImageSet.joined([part for part in parts if len(part)])

    def _compute(self, extractor: Extractor, images: ImageSet) -> None:
        """Each rank takes one stretch of the images and writes its own chunks, so none waits for another."""
        how, extractors = self._how, [extractor]
        if self._rank == 0:
            _log.info("%s of %s images go through the %s, once.", f"{len(images):,}", f"{len(self):,}", how.title)
        own = images.subset(np.array_split(np.arange(len(images)), self._ranks)[self._rank])
        if how.companion and len(own):
            companion = Extractor(*how.companion, FeatureStore(*how.companion))
            found = companion.store.find(np.unique(image_keys(own)), only_float32=how.precision == "fp32").found
            extractors += [companion] * bool(found.mean() < 0.5 and companion.store.folder != self._store.folder)
        with progress("features", len(images), shown=self._rank == 0) as advance:
            self.seconds = compute_features(extractors, own, how, lambda count: advance(count * self._ranks))

    def _share_between_disks(self) -> None:
        """Rows that some rank cannot find are sent to it by the last rank that can, and stored on its own disk."""
        assert self._places is not None
        found, device = self._places.found, self._how.device
        votes = torch.from_numpy(np.stack([found * (self._rank + 1), ~found]).astype(np.int32)).to(device)
        dist.all_reduce(votes, dist.ReduceOp.MAX)
        sender, lacked = votes.cpu().numpy()
        if not sender.all():
            raise TrainingError(f"Features vanished from {self._store.folder} during the run. Run it again.")
        wanted = np.flatnonzero(lacked)
        for start in range(0, len(wanted), _ROWS_IN_A_MESSAGE):
            rows = wanted[start : start + _ROWS_IN_A_MESSAGE]
            values, mine = torch.zeros(len(rows), self._store.width), sender[rows] == self._rank + 1
            values[mine] = self._read(rows[mine])
            dist.all_reduce(values := values.to(device))
            if (new := ~found[rows]).any():
                self._store.add(self._keys[rows[new]], values.cpu()[new], self.precision)
        if not found.all():
            self._places = self._find()
