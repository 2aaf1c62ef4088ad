"""What the DALI graph is fed: encoded images, and a row of crop boxes for each.

DALI's own reader and random operators keep state, which would rule out exact resume and a change of world size.
"""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_shards.loaders.schedule import Schedule
from data_shards.loaders.view_plan import LUMA, ViewPlan
from data_shards.processes import obey_only

_NO_BLUR_SIGMA = 0.01  # DALI refuses 0; this gives the neighbours a weight of exactly 0


@dataclass(frozen=True)
class Feed:
    """The callback of one stream's `external_source`."""

    schedule: Schedule
    stream: str

    def __call__(self, number: int) -> tuple[list[np.ndarray], np.ndarray]:
        plan, images = self.schedule.plan(self.stream, number), self.schedule.streams[self.stream].images
        encoded = [np.frombuffer(images.read(row), np.uint8) for row in plan.rows.tolist()]
        # One array, as DALI spends time on the training thread for every sample of every array.
        return encoded, np.concatenate([view.boxes for view in plan.views.values()], axis=1, dtype=np.float32)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive_in_reader, (self.schedule, self.stream, os.getpid())


def parameters(plan: ViewPlan) -> dict[str, np.ndarray]:
    """A view's plan in DALI's conventions, each entry [B, n], for a graph of your own that goes on past the crop."""
    count, size = len(plan.boxes), plan.view.size
    found = {"corner": plan.boxes[:, :2], "extent": plan.boxes[:, 2:]}
    if plan.flip is not None:
        found["flip"] = plan.flip
    if plan.warp is not None:  # from coordinates between -1 and 1 to pixels
        linear = plan.warp[:, :, :2]
        found["warp"] = np.dstack([linear, size / 2 * (plan.warp[:, :, 2] + 1 - linear.sum(axis=2))])
    if plan.colour is not None:
        colour = plan.colour
        found |= {"gain": colour.gain, "matrix": colour.matrix.transpose(0, 2, 1), "lift": colour.lift[:, None] * LUMA}
    if plan.sigma is not None:
        found["sigma"] = plan.sigma.clip(min=_NO_BLUR_SIGMA)
    return {name: values.reshape(count, -1) for name, values in found.items()}


def _arrive_in_reader(schedule: Schedule, stream: str, parent: int) -> Feed:
    """Runs first in each of DALI's reader processes, which start with the job's signals blocked."""
    if os.getpid() != parent:
        obey_only(parent)
    return Feed(schedule, stream)
