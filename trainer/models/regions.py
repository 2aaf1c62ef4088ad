"""Sums an image's patches up in a few regions of like patches, which are small enough to store."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.inner_features import Watcher, as_tokens

SIDE = 4
COUNT = SIDE**2
_WIDEST, _ROUNDS, _SHARPNESS = 384, 3, 20.0
_PLACE = 3


class Regions(NamedTuple):
    features: Tensor
    """[B, COUNT, D], of length 1."""
    hearts: Tensor
    """[B, COUNT, 2]: across and down, from 0 to 1, the patch that is most like the whole region."""
    outwards: Tensor
    """[B, COUNT]: how far its patches lie from the image's centre, where 1 is the edge."""

    @classmethod
    def unpacked(cls, stored: Tensor) -> "Regions":
        rows = stored.unflatten(1, (COUNT, -1))
        return cls(rows[..., _PLACE:], rows[..., :2], rows[..., 2])


class RegionFinder(Watcher):
    """Groups a block's patches by a few rounds of soft k-means, starting from a grid."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """After the network's pass: the packed `Regions`, and each patch's share in them [B, COUNT, side, side]."""
        tokens = as_tokens(self.output())
        with torch.autocast(tokens.device.type, enabled=False):  # rounding would move the borders
            return find_regions(tokens[:, -(math.isqrt(tokens.shape[1]) ** 2) :])  # class and register tokens lead


def find_regions(patches: Tensor) -> tuple[Tensor, Tensor]:
    side, width = math.isqrt(patches.shape[1]), patches.shape[2]
    folds = -(-width // _WIDEST)  # channels are added up in groups, which keeps angles nearly as they are
    patches = F.pad(patches - patches.mean(2, keepdim=True), (0, -width % folds)).unflatten(2, (folds, -1)).sum(2)
    patches = F.normalize(patches, dim=2)
    distinct = F.normalize(patches - patches.mean(1, keepdim=True), dim=2)

    line = (torch.arange(side, device=patches.device) + 0.5) / side
    places = torch.stack([line.repeat(side), line[:, None].expand(side, side).flatten()], 1)
    cells = (torch.arange(SIDE, device=patches.device) + 0.5) / SIDE
    is_near = ((line - cells[:, None]).abs() <= 0.5 / min(side, SIDE)).to(patches.dtype)
    shares = (is_near[:, None, :, None] * is_near[None, :, None, :]).reshape(COUNT, side**2)
    for _ in range(_ROUNDS):
        likeness = F.normalize(shares @ distinct, dim=2) @ distinct.mT
        shares = (_SHARPNESS * likeness).softmax(1)

    weights = shares / shares.sum(2, keepdim=True).clamp(min=1e-12)
    hearts = places[(shares * (likeness + 1)).argmax(2)]
    outwards = weights @ (2 * places - 1).abs().amax(1, keepdim=True)
    packed = torch.cat([hearts, outwards, F.normalize(weights @ patches, dim=2)], 2)
    return packed.flatten(1), shares.unflatten(2, (side, side))
