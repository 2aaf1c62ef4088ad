"""The steps of a view after the crop, for a batch at a time, on any device."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from concept_kernels import VIEW_STEPS, plain_views, render_view
from concept_kernels.view_steps import upload
from data_shards.loaders.view_plan import ViewPlan


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Starts a copy to the device without waiting for it."""
    return upload(values, device)


def render(
    crops: Tensor, plan: ViewPlan, device: torch.device, at_once: int | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Turns uint8 [B, S, S, 3] crops into the finished view: [B, 3, S, S], channels last.

    `at_once` limits the images that are worked on together, which does not change the result.
    """
    crops = to_device(crops, device)
    if plan.only_crops:  # so that prediction needs no compiler
        return torch.div(crops, 255, out=crops.new_empty(crops.shape, dtype=dtype)).permute(0, 3, 1, 2)
    steps = _steps(plan)
    if at_once is None:
        return render_view(crops, steps, dtype)
    parts = (slice(start, start + at_once) for start in range(0, len(crops), at_once))
    return torch.cat([render_view(crops[rows], steps[rows], dtype) for rows in parts])


def finish(pixels: Tensor, plan: ViewPlan) -> Tensor:
    """The steps after the blur, for float32 [B, S, S, 3] pixels that a pipeline of your own has taken that far."""
    pixels = pixels.clone()
    plain_views.take_steps(pixels, _steps(replace(plan, warp=None, colour=None, sigma=None)))
    return pixels.permute(0, 3, 1, 2)


def _steps(plan: ViewPlan) -> np.ndarray:
    steps = np.zeros(len(plan.boxes), VIEW_STEPS)
    if plan.flip is not None:
        steps["flips"] = plan.flip
    if plan.warp is not None:
        steps["warps"], steps["warp"] = 1, plan.warp
    if (colour := plan.colour) is not None:
        steps["recolours"], steps["gain"] = colour.active, colour.gain
        steps["matrix"], steps["lift"] = colour.matrix, colour.lift
    if plan.sigma is not None:
        steps["sigma"] = plan.sigma
    if plan.palette is not None:
        steps["restyles"], steps["palette"] = 1, plan.palette
    if plan.kernels is not None:
        steps["convolves"], steps["kernels"] = plan.kernels.any(axis=(1, 2, 3, 4)), plan.kernels
    if plan.noise is not None:
        steps["noisy"] = plan.noise[0].any(axis=(1, 2, 3))
        for grid in plan.noise:
            steps[f"noise_{grid.shape[-1]}"] = grid
    if plan.erased is not None:
        steps["erased"] = plan.erased
    return steps
