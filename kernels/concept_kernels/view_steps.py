"""Each image's parameters for `render_view`. They stay on the host, where they are drawn."""

import math

import numpy as np
import torch
from torch import Tensor

NOISE_CELLS = (4, 8, 16)
LARGEST_SIGMA = 32
# The same record is ViewSteps in csrc/view.h. A switch is 0 or 1, and the steps run in this order.
VIEW_STEPS = np.dtype(
    [
        ("flips", "f4"),
        ("warps", "f4"),
        ("warp", "f4", (2, 3)),  # from a place in the result to a place in the crop, both from -1 to 1
        ("recolours", "f4"),  # clip(bright @ matrix + lift * mean luma of bright), where bright = clip(gain * rgb)
        ("gain", "f4"),
        ("matrix", "f4", (3, 3)),
        ("lift", "f4"),
        ("sigma", "f4"),  # of the blur, in pixels; 0: none
        ("restyles", "f4"),  # clip(rgb @ palette[:3] + palette[3])
        ("palette", "f4", (4, 3)),
        ("convolves", "f4"),
        ("kernels", "f4", (3, 3, 3, 3)),  # out, in, down, across
        ("erased", "f4", (2, 2)),  # where the box that is hidden last starts and ends, across and then down
        ("noisy", "f4"),
        *((f"noise_{cells}", "f4", (3, cells, cells)) for cells in NOISE_CELLS),  # in units of the image's spread
    ]
)


def as_table(steps: np.ndarray) -> Tensor:
    """The records as float32 [B, numbers], which is how an op takes them."""
    return torch.from_numpy(np.ascontiguousarray(steps).view(np.float32).reshape(-1, VIEW_STEPS.itemsize // 4))


def as_steps(table: Tensor) -> np.ndarray:
    return table.contiguous().numpy().view(VIEW_STEPS)[:, 0]


def blur_radius(steps: np.ndarray) -> int:
    """Pixels that the widest blur reaches on each side: three standard deviations."""
    return math.ceil(3 * float(steps["sigma"].max()))


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Starts a copy to the device without waiting for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")
