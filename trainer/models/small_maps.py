"""3 x 3 convolutions on small feature maps by Winograd's algorithm, which torch's CPU library does not use.

A ResNet on small images spends most of its time there. The result is the same within float32 rounding.
"""

import functools

import numpy as np
import torch
from torch import Tensor, nn

_LARGEST_SIDE, _FEWEST_CHANNELS = 8, 128
_TILE = 4
_POINTS = (0, 1, -1, 0.5, -2)  # of the polynomials; these round less than 0, ±1, ±2


class SmallMapConv(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        count, channels, side, other_side = maps.shape
        # With few images, transforming the weights costs more than the products save.
        enough = side == 1 or (count >= 16 if side == 2 else count * side**2 >= 2 * channels)
        pays = enough and side == other_side <= _LARGEST_SIDE
        if not pays or maps.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(maps)
        if side == 1:  # the other taps meet only padding
            return (maps.flatten(1) @ self.weight[:, :, 1, 1].T)[..., None, None]
        for_weights, for_maps, back = _transforms(side)
        weights = (for_weights @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)).view(len(for_weights), -1, channels)
        tiles = (for_maps @ maps.permute(2, 3, 0, 1).reshape(side**2, -1)).view(len(weights), -1, channels)
        result = (back @ (tiles @ weights.mT).view(len(for_maps), -1)).view(side, side, count, -1)
        return result.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def speed_up_small_maps(network: nn.Module) -> None:
    """For a network that trains on a CPU. Its parameters and their names stay."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.in_channels >= _FEWEST_CHANNELS and layer.bias is None:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros"):
                layer.__class__ = SmallMapConv


@functools.cache
def _transforms(side: int) -> tuple[Tensor, ...]:
    """Matrices for the 9 taps, for a map's pixels (which pad and tile it too), and from the products to pixels."""
    tile, tiles = min(side, _TILE), -(-side // _TILE)
    points = tile + 2

    def evaluation(terms: int) -> np.ndarray:  # the last point is infinity
        return np.vstack([np.vander(_POINTS[: points - 1], terms, increasing=True), np.eye(terms)[-1]])

    forth, back = np.zeros((points, tiles, tiles * tile + 2)), np.zeros((tiles * tile, points, tiles))
    for number, start in enumerate(range(0, side, tile)):
        forth[:, number, start : start + points] = np.linalg.inv(evaluation(points)).T
        back[start : start + tile, :, number] = evaluation(tile).T
    forth, back = forth[..., 1 : side + 1], back[:side]
    matrices = (
        np.kron(evaluation(3), evaluation(3)),
        np.einsum("aiy,bjx->abijyx", forth, forth).reshape(-1, side**2),
        np.einsum("yai,xbj->yxabij", back, back).reshape(side**2, -1),
    )
    return tuple(torch.from_numpy(matrix).float() for matrix in matrices)
