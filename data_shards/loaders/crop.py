"""The first step of a view: cutting a box out of an image and resizing it, with antialiasing."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional


def pixels_of(image: Image.Image) -> Tensor:
    """An RGB image as uint8 [H, W, 3]."""
    return torch.frombuffer(bytearray(image.tobytes()), dtype=torch.uint8).view(image.height, image.width, 3)


def crop(pixels: Tensor, box: np.ndarray, size: int) -> Tensor:
    """The same box of uint8 [B, H, W, 3] images, as uint8 [B, size, size, 3]."""
    left, top, width, height = box.tolist()
    cut = pixels[:, top : top + height, left : left + width]
    if width == height == size:
        return cut
    # torch has a vectorised resize for uint8 with channels last, several times faster than Pillow's.
    resized = functional.interpolate(
        cut.contiguous().permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True
    )
    return resized.permute(0, 2, 3, 1)


def crop_small(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each image's own box of uint8 [B, H, W, 3], by two batched matrix products: quick for small images only."""
    count, height, width, _ = pixels.shape
    across = _filter_weights(boxes[:, 0], boxes[:, 2], width, size)
    down = _filter_weights(boxes[:, 1], boxes[:, 3], height, size)
    columns = torch.bmm(across, pixels.transpose(1, 2).reshape(count, width, height * 3).float())
    rows = torch.bmm(down, columns.view(count, size, height, 3).transpose(1, 2).reshape(count, height, size * 3))
    return rows.round_().to(torch.uint8).view(count, size, size, 3)


def _filter_weights(start: Tensor, extent: Tensor, length: int, size: int) -> Tensor:
    """[B, size, length]: the triangle filter of a bilinear resize, widened when shrinking and cut off at the box."""
    start, extent = start[:, None, None].float(), extent[:, None, None].float()
    step = extent / size
    inputs = torch.arange(length, device=start.device) + 0.5 - start
    outputs = (torch.arange(size, device=start.device)[:, None] + 0.5) * step
    weights = (outputs - inputs).abs_().div_(-step.clamp(min=1)).add_(1).clamp_(min=0)
    weights *= (inputs > 0) & (inputs < extent)
    return weights.div_(weights.sum(dim=2, keepdim=True))
