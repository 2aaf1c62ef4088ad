"""The steps of a view after the crop, for a batch at a time, on any device.

Each step takes float32 [B, S, S, 3] pixels, the view's plan and the rows of the plan that they stand for.
Branches read the plan, which is on the host, so nothing waits for the device. An image that a step does not
concern passes through it unchanged to the last bit.
"""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from data_shards.loaders.view_plan import LUMA, ViewPlan

# A CPU is quickest when the pixels stay in its cache from step to step; that also lets it skip most steps.
_CPU_PIXELS_AT_ONCE = 64 * 32 * 32
_FOUR_BLOCKS = np.eye(4, dtype=np.float32)[:, None, :, None]


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Starts a copy to the device without waiting for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def render(crops: Tensor, plan: ViewPlan, device: torch.device, at_once: int | None = None) -> Tensor:
    """Turns uint8 [B, S, S, 3] crops into the finished view: float32 [B, 3, S, S], channels last."""
    count, size = len(crops), plan.view.size
    at_once = at_once or (max(1, _CPU_PIXELS_AT_ONCE // size**2) if device.type == "cpu" else count)
    crops = to_device(crops, device)
    if device.type == "cpu":  # NumPy asks for huge pages, which halves the cost of first touching the memory
        result = torch.from_numpy(np.empty(crops.shape, np.float32))
    else:
        result = torch.empty(crops.shape, dtype=torch.float32, device=device)
    for start in range(0, count, at_once):
        rows = slice(start, start + at_once)
        pixels = result[rows].copy_(_flip(crops[rows], plan, rows)).div_(255)
        for step in (_warp, _recolour, _blur, _convolve, _add_noise, _erase):
            step(pixels, plan, rows)
    return result.permute(0, 3, 1, 2)


def finish(pixels: Tensor, plan: ViewPlan) -> Tensor:
    """The steps after the blur, for float32 [B, S, S, 3] pixels that DALI has taken that far."""
    if plan.view.convolve or plan.view.noise or plan.view.erase:
        pixels = pixels.clone()  # DALI's own buffer may serve another view too
        for step in (_convolve, _add_noise, _erase):
            step(pixels, plan, slice(None))
    return pixels.permute(0, 3, 1, 2)


def _flip(crops: Tensor, plan: ViewPlan, rows: slice) -> Tensor:
    if plan.flip is None or not (chosen := plan.flip[rows]).any():
        return crops
    flipped = crops.permute(0, 3, 1, 2).flip(3).permute(0, 2, 3, 1)
    if chosen.all():
        return flipped
    kept = to_device(np.flatnonzero(~chosen), crops.device)
    return flipped.index_copy_(0, kept, crops.index_select(0, kept))


def _warp(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    if plan.warp is None:
        return
    size = plan.view.size
    warp = to_device(plan.warp[rows], pixels.device)[..., None, None]
    centres = (torch.arange(size, device=pixels.device) * 2 + 1) / size - 1
    # Not affine_grid: its matrix product is slower, and is rounded to ten bits where TF32 is on.
    grid = (warp[:, :, 0] * centres + warp[:, :, 2]) + warp[:, :, 1] * centres[:, None]
    planes = pixels.permute(0, 3, 1, 2)
    warped = functional.grid_sample(
        planes, grid.permute(0, 2, 3, 1).contiguous(), padding_mode="border", align_corners=False
    )
    planes.copy_(warped.clamp_(0, 1))


def _recolour(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    colour, device = plan.colour, pixels.device
    if colour is None or not colour.active[rows].any():
        return
    count, size = len(pixels), plan.view.size
    bright = (pixels.view(count, -1) * to_device(colour.gain[rows, None], device)).clamp_(max=1)
    sums = bright.view(count, size, size * 3).sum(dim=1).view(count, size, 3).sum(dim=1)
    weights = (colour.lift[rows, None] * LUMA / size**2).astype(np.float32)
    lift = (sums * to_device(weights, device)).sum(dim=1, keepdim=True)
    _mix_channels(bright.view(count, -1, 3), colour.matrix[rows], out=pixels.view(count, -1, 3))
    pixels.view(count, -1).add_(lift).clamp_(0, 1)


def _mix_channels(pixels: Tensor, matrices: np.ndarray, out: Tensor) -> None:
    """Multiplies each image's [pixels, 3] by its own 3 x 3 matrix."""
    count, length, _ = pixels.shape
    if pixels.device.type == "cpu" and length % 4 == 0:
        # Four pixels at a time, by a block-diagonal matrix, fill the CPU's vectors: four times as fast.
        blocks = (_FOUR_BLOCKS * matrices[:, None, :, None, :]).reshape(count, 12, 12)
        torch.bmm(pixels.view(count, -1, 12), torch.from_numpy(blocks), out=out.view(count, -1, 12))
    else:
        weights = to_device(matrices, pixels.device)
        torch.mul(pixels[..., :1], weights[:, :1], out=out)
        out.addcmul_(pixels[..., 1:2], weights[:, 1:2]).addcmul_(pixels[..., 2:], weights[:, 2:])


def _blur(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    if plan.sigma is None or not (chosen := np.flatnonzero(plan.sigma[rows])).size:
        return
    size, device = plan.view.size, pixels.device
    taps = to_device(_gaussian_taps(plan.sigma[rows][chosen]), device)[..., None, None, None]
    radius = len(taps) // 2
    mirrored = to_device(np.pad(np.arange(size), radius, mode="reflect"), device)
    which = to_device(chosen, device)
    blurred = pixels if len(chosen) == len(pixels) else pixels.index_select(0, which)
    # Shifted sums beat a convolution here: three channels fill no vector, and each image has its own kernel.
    for axis in (1, 2):
        edges = (blurred.index_select(axis, mirrored[:radius]), blurred.index_select(axis, mirrored[-radius:]))
        padded = torch.cat([edges[0], blurred, edges[1]], dim=axis)
        blurred.zero_()
        for shift, tap in enumerate(taps):
            blurred.addcmul_(padded.narrow(axis, shift, size), tap)
    blurred.clamp_(max=1)
    if blurred is not pixels:
        pixels.index_copy_(0, which, blurred)


def _gaussian_taps(sigma: np.ndarray) -> np.ndarray:
    """float32 [taps, B]: each image's kernel out to three standard deviations, padded with zeros to the widest."""
    sigma = sigma.astype(np.float64)
    radius = math.ceil(3 * sigma.max())
    offsets = np.arange(-radius, radius + 1)[:, None]
    taps = np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= np.ceil(3 * sigma))
    return (taps / taps.sum(axis=0)).astype(np.float32)


def _convolve(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    """Each channel of the result has the mean 0.5 and the spread 0.25, before it is cut to 0..1."""
    if plan.kernels is None or not (chosen := np.flatnonzero(plan.kernels[rows].any(axis=(1, 2, 3, 4)))).size:
        return
    size, which = plan.view.size, to_device(chosen, pixels.device)
    kernels = to_device(plan.kernels[rows][chosen], pixels.device)[..., None, None]
    padded = functional.pad(pixels.index_select(0, which).permute(0, 3, 1, 2).contiguous(), (1,) * 4, "replicate")
    result = padded.new_zeros(len(chosen), 3, size, size)
    for channel, down, across in itertools.product(range(3), repeat=3):
        shifted = padded[:, channel, None, down : down + size, across : across + size]
        result.addcmul_(shifted, kernels[:, :, channel, down, across])
    result -= result.mean((2, 3), keepdim=True)
    result *= (result.square().mean((2, 3), keepdim=True) + 1e-4).rsqrt() / 4
    pixels.index_copy_(0, which, result.add_(0.5).clamp_(0, 1).permute(0, 2, 3, 1))


def _add_noise(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    if plan.noise is None or not (chosen := np.flatnonzero(plan.noise[0][rows].any(axis=(1, 2, 3)))).size:
        return
    which = to_device(chosen, pixels.device)
    planes = pixels.index_select(0, which).permute(0, 3, 1, 2).contiguous()
    spread = (planes - planes.mean((2, 3), keepdim=True)).square().mean((2, 3), keepdim=True).sqrt()
    for grid in plan.noise:
        cells = to_device(grid[rows][chosen], pixels.device)
        planes.addcmul_(functional.interpolate(cells, plan.view.size, mode="bilinear"), spread)
    pixels.index_copy_(0, which, planes.clamp_(0, 1).permute(0, 2, 3, 1))


def _erase(pixels: Tensor, plan: ViewPlan, rows: slice) -> None:
    if plan.erased is None:
        return
    places, edges = np.arange(plan.view.size), plan.erased[rows]
    across, down = to_device((edges[..., :1] <= places) & (places < edges[..., 1:]), pixels.device).unbind(1)
    colour = pixels.flatten(2).mean(1).unflatten(1, (-1, 3)).mean(1)
    pixels.copy_(torch.where((down[:, :, None] & across[:, None, :])[..., None], colour[:, None, None], pixels))
