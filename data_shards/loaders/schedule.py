"""Which samples a rank gets in each batch, and with which random numbers. All loaders follow one schedule."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from data_shards.loaders.batch import Stream
from data_shards.loaders.view_plan import ViewPlan, plan_view
from data_shards.order import step_positions
from data_shards.randomness import Draws


@dataclass(frozen=True)
class BatchPlan:
    """Everything about a rank's batch of one stream, except its pixels."""

    rows: np.ndarray
    valid: np.ndarray
    random: np.ndarray
    views: dict[str, ViewPlan]


@dataclass(frozen=True)
class Schedule:
    """Maps a batch's number, counted from this schedule's start, to its plans."""

    streams: Mapping[str, Stream]
    rank: int
    world_size: int
    seed: int = 0
    start_step: int = 0
    length: int | None = None
    """The number of batches in one pass of evaluation, in the set's own order. None is endless training."""

    def numbers(self) -> Iterable[int]:
        return itertools.count() if self.length is None else range(self.length)

    def share(self, stream: str) -> int:
        """The most samples of a stream that this rank gets in one batch."""
        return len(range(self.rank, self.streams[stream].batch_size, self.world_size))

    def plans(self, number: int) -> dict[str, BatchPlan]:
        return {name: self.plan(name, number) for name in self.streams}

    def plan(self, name: str, number: int) -> BatchPlan:
        stream = self.streams[name]
        count = len(stream.images)
        positions = step_positions(self.start_step + number, stream.batch_size, self.rank, self.world_size)
        if self.length is None:
            rows, valid = stream.rows_at(positions, self.seed, name), np.ones(len(positions), bool)
        else:
            # The last batch shrinks to the longest share of any rank, and shorter shares are padded.
            positions = positions[positions - self.rank < count]
            rows, valid = positions % count, positions < count
        draws = Draws((self.seed, name), positions)
        sizes = stream.images.sizes[rows]
        views = {key: plan_view(view, sizes, draws.within("view", key)) for key, view in stream.views.items()}
        return BatchPlan(rows, valid, draws.uniform("random", stream.random_draws).astype(np.float32), views)
