"""The op that draws views: its public function and registration."""

import numpy as np
import torch
from torch import Tensor

from concept_kernels.arguments import check_render_view
from concept_kernels.backends import kernels_for
from concept_kernels.registration import register
from concept_kernels.view_steps import as_table


def render_view(crops: Tensor, steps: np.ndarray, dtype: torch.dtype = torch.float32) -> Tensor:
    """Flips, warps, recolours, blurs, convolves, adds noise and erases, with each image's own parameters.

    Args:
        crops: uint8 [B, S, S, 3], on the device that is to do the work.
        steps: B records of the type `VIEW_STEPS`. `np.zeros(B, VIEW_STEPS)` takes no step.
        dtype: of the result. The arithmetic is float32.

    Returns:
        [B, 3, S, S] from 0 to 1, channels last. No image depends on the others in the batch.
    """
    check_render_view(crops, steps, dtype)
    return _op(crops, as_table(steps), dtype).permute(0, 3, 1, 2)


def _render(crops: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return kernels_for(crops).render_view(crops, table, dtype)


def _shape(crops: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    return crops.new_empty(crops.shape, dtype=dtype)


_op = register("render_view", "(Tensor crops, Tensor table, ScalarType dtype) -> Tensor", _render, _shape)
