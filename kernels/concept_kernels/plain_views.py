"""The steps of a view in plain torch, on any device: the reference, and the path without a compiler.

Each step changes float32 [B, S, S, 3] pixels in place. Branches read the parameters, which are on the host, so
nothing waits for the device. An image that a step does not concern passes through it unchanged to the last bit.
"""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from concept_kernels.reference import without_autocast
from concept_kernels.view_steps import NOISE_CELLS, as_steps, blur_radius, upload

_LUMA = np.array([0.299, 0.587, 0.114])
# A CPU is quickest when the pixels stay in its cache from step to step; that also lets it skip most steps.
_CPU_PIXELS_AT_ONCE = 64 * 32 * 32
_FOUR_BLOCKS = np.eye(4, dtype=np.float32)[:, None, :, None]


def render_view(crops: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    """See `concept_kernels.render_view`. The result is [B, S, S, 3]."""
    steps, count, size = as_steps(table), len(crops), crops.shape[1]
    if crops.is_cpu:  # NumPy asks for huge pages, which halves the cost of first touching the memory
        result, at_once = torch.from_numpy(np.empty(crops.shape, np.float32)), _CPU_PIXELS_AT_ONCE // size**2
    else:
        result, at_once = crops.new_empty(crops.shape, dtype=torch.float32), count
    for start in range(0, count, at_once := max(1, at_once)):
        rows = slice(start, start + at_once)
        take_steps(result[rows].copy_(_flipped(crops[rows], steps[rows])).div_(255), steps[rows])
    return result.to(dtype)


def take_steps(pixels: Tensor, steps: np.ndarray) -> None:
    """All steps after the flip."""
    erases = (steps["erased"][:, :, 0] < steps["erased"][:, :, 1]).all(axis=1)
    switches = (*(steps[name] for name in ("warps", "recolours", "sigma", "restyles", "convolves", "noisy")), erases)
    for step, switch in zip((_warp, _recolour, _blur, _restyle, _convolve, _add_noise, _erase), switches, strict=True):
        if (chosen := np.flatnonzero(switch)).size:
            with without_autocast(pixels.device), _rows(pixels, chosen) as part:
                step(part, steps if part is pixels else steps[chosen])


@contextlib.contextmanager
def _rows(pixels: Tensor, chosen: np.ndarray) -> Iterator[Tensor]:
    if len(chosen) == len(pixels):
        yield pixels
        return
    which = upload(chosen, pixels.device)
    part = pixels.index_select(0, which)
    yield part
    pixels.index_copy_(0, which, part)


def _beside(pixels: Tensor, values: np.ndarray) -> Tensor:
    return upload(np.array(values, np.float32), pixels.device)


def _flipped(crops: Tensor, steps: np.ndarray) -> Tensor:
    if not (chosen := steps["flips"] != 0).any():
        return crops
    flipped = crops.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
    if chosen.all():
        return flipped
    kept = upload(np.flatnonzero(~chosen), crops.device)
    return flipped.index_copy_(0, kept, crops.index_select(0, kept))


def _warp(pixels: Tensor, steps: np.ndarray) -> None:
    size, warp = pixels.shape[1], _beside(pixels, steps["warp"])[..., None, None]
    centres = (torch.arange(size, device=pixels.device) * 2 + 1) / size - 1
    # Not affine_grid: its matrix product is slower, and is rounded to ten bits where TF32 is on.
    grid = (warp[:, :, 0] * centres + warp[:, :, 2]) + warp[:, :, 1] * centres[:, None]
    planes = pixels.permute(0, 3, 1, 2)
    warped = functional.grid_sample(
        planes, grid.permute(0, 2, 3, 1).contiguous(), padding_mode="border", align_corners=False
    )
    planes.copy_(warped.clamp_(0, 1))


def _recolour(pixels: Tensor, steps: np.ndarray) -> None:
    count, size = pixels.shape[:2]
    bright = (pixels.view(count, -1) * _beside(pixels, steps["gain"][:, None])).clamp_(0, 1)
    sums = bright.view(count, size, size * 3).sum(dim=1).view(count, size, 3).sum(dim=1)
    lift = (sums * _beside(pixels, steps["lift"][:, None] * _LUMA / size**2)).sum(dim=1, keepdim=True)
    _mix_channels(bright.view(count, -1, 3), steps["matrix"], out=pixels.view(count, -1, 3))
    pixels.view(count, -1).add_(lift).clamp_(0, 1)


def _restyle(pixels: Tensor, steps: np.ndarray) -> None:
    rows = pixels.view(len(pixels), -1, 3)
    _mix_channels(rows.clone(), steps["palette"][:, :3], out=rows)
    rows.add_(_beside(pixels, steps["palette"][:, 3:])).clamp_(0, 1)


def _mix_channels(pixels: Tensor, matrices: np.ndarray, out: Tensor) -> None:
    """Multiplies each image's [pixels, 3] by its own 3 x 3 matrix."""
    count, length, _ = pixels.shape
    if pixels.is_cpu and length % 4 == 0:
        # Four pixels at a time, by a block-diagonal matrix, fill the CPU's vectors: four times as fast.
        blocks = (_FOUR_BLOCKS * matrices[:, None, :, None, :]).reshape(count, 12, 12)
        torch.bmm(pixels.view(count, -1, 12), torch.from_numpy(blocks), out=out.view(count, -1, 12))
    else:
        weights = _beside(pixels, matrices)
        torch.mul(pixels[..., :1], weights[:, :1], out=out)
        out.addcmul_(pixels[..., 1:2], weights[:, 1:2]).addcmul_(pixels[..., 2:], weights[:, 2:])


def _blur(pixels: Tensor, steps: np.ndarray) -> None:
    """Each image's Gaussian reaches three of its standard deviations."""
    size, radius, sigma = pixels.shape[1], blur_radius(steps), steps["sigma"].astype(np.float64)
    offsets = np.arange(-radius, radius + 1)[:, None]
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= np.ceil(3 * sigma))
    taps = _beside(pixels, weights / weights.sum(axis=0))[..., None, None, None]
    mirrored = upload(np.pad(np.arange(size), radius, mode="reflect"), pixels.device)
    # Shifted sums beat a convolution here: three channels fill no vector, and each image has its own kernel.
    for axis in (1, 2):
        edges = (pixels.index_select(axis, mirrored[:radius]), pixels.index_select(axis, mirrored[-radius:]))
        padded = torch.cat([edges[0], pixels, edges[1]], dim=axis)
        pixels.zero_()
        for shift, tap in enumerate(taps):
            pixels.addcmul_(padded.narrow(axis, shift, size), tap)
    pixels.clamp_(max=1)


def _convolve(pixels: Tensor, steps: np.ndarray) -> None:
    """Each channel of the result has the mean 0.5 and the spread 0.25, before it is cut to 0..1."""
    size, kernels = pixels.shape[1], _beside(pixels, steps["kernels"])[..., None, None]
    padded = functional.pad(pixels.permute(0, 3, 1, 2).contiguous(), (1,) * 4, "replicate")
    result = padded.new_zeros(len(pixels), 3, size, size)
    for channel, down, across in itertools.product(range(3), repeat=3):
        shifted = padded[:, channel, None, down : down + size, across : across + size]
        result.addcmul_(shifted, kernels[:, :, channel, down, across])
    result -= result.mean((2, 3), keepdim=True)
    result *= (result.square().mean((2, 3), keepdim=True) + 1e-4).rsqrt() / 4
    pixels.copy_(result.add_(0.5).clamp_(0, 1).permute(0, 2, 3, 1))


def _add_noise(pixels: Tensor, steps: np.ndarray) -> None:
    planes = pixels.permute(0, 3, 1, 2).contiguous()
    spread = (planes - planes.mean((2, 3), keepdim=True)).square().mean((2, 3), keepdim=True).sqrt()
    for cells in NOISE_CELLS:
        grid = _beside(pixels, steps[f"noise_{cells}"])
        planes.addcmul_(functional.interpolate(grid, pixels.shape[1], mode="bilinear"), spread)
    pixels.copy_(planes.clamp_(0, 1).permute(0, 2, 3, 1))


def _erase(pixels: Tensor, steps: np.ndarray) -> None:
    places, edges = np.arange(pixels.shape[1]), np.floor(steps["erased"])
    across, down = upload((edges[..., :1] <= places) & (places < edges[..., 1:]), pixels.device).unbind(1)
    colour = pixels.flatten(2).mean(1).unflatten(1, (-1, 3)).mean(1)
    pixels.copy_(torch.where((down[:, :, None] & across[:, None, :])[..., None], colour[:, None, None], pixels))
