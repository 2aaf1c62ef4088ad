"""How a domain's images look, whatever they show: colour, sharpness and scale."""

import re
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet, View, eval_batches
from data_shards.view import Colours
from trainer.adaptation.kinds import fair_sample

_IMAGES, _SIDE = 128, 128
_COLOUR_WORDS = re.compile(
    r"(?<![a-z])(colou?r(s|ed)?|hue|(red|redd|orange|yellow|green|blue|blu|purple|violet|pink|brown|gr[ae]y)(ish)?)(?![a-z])"
)
_TOLD_BY_COLOUR = 0.4
"""The share of a concept's variance that hues alone must explain, in images that they were not fitted to."""


class Appearance(NamedTuple):
    colours: Colours
    sharpness: float
    """How much neighbouring pixels differ, against pixels four apart: 0.25 in a blur, and 1 in noise."""
    scale: float
    """How far apart pixels become unlike each other, as a share of the side: the size of what is shown."""
    pixels: int
    """The median shorter side."""

    @classmethod
    def of(cls, images: ImageSet) -> Self:
        pixels = pixels_of(fair_sample(images, _IMAGES), _SIDE)
        mean = pixels.mean((0, 2, 3))
        spread = (pixels - mean[:, None, None]).square_().mean((0, 2, 3)).sqrt()  # torch.std takes five times as long
        colours = Colours(*(tuple(part.clamp(min=0.01).double().round(decimals=3).tolist()) for part in (mean, spread)))
        grey, gaps = pixels.mean(1), torch.tensor([1, 2, 4, 8, 16, 32])
        differences = torch.stack([_difference(grey, gap) for gap in gaps.tolist()]) + 1e-12
        # Where the differences grow, by the mean logarithm of the gap.
        growth = F.normalize(differences.diff(dim=0).clamp(min=1e-12), p=1, dim=0)
        scale = (gaps[1:].log() @ growth).median().exp() / _SIDE
        sharpness = (differences[0] / differences[2]).median().sqrt()
        return cls(colours, round(float(sharpness), 3), round(float(scale), 4), int(np.median(images.sizes.min(1))))


def pixels_of(images: ImageSet, side: int) -> Tensor:
    """[N, 3, side, side] on the host, for a few images."""
    view, host = View(side, squash=True), torch.device("cpu")
    batches = eval_batches(images.without_labels(), view, 32, loader="workers", workers=0, device=host)
    return torch.cat([batch.views["eval"][batch.valid] for batch in batches])


def _difference(grey: Tensor, gap: int) -> Tensor:
    return sum((rows[:, gap:] - rows[:, :-gap]).square_().mean((1, 2)) for rows in (grey, grey.mT))  # type: ignore[return-value]


def colour_concepts(images: ImageSet) -> list[str]:
    """The concepts that are named after a colour, or that the images' hues give away."""
    if not images.concept_names or not len(images):
        return []
    sample = fair_sample(images, 2 * _IMAGES)
    hues, found = _hues(pixels_of(sample, 32)), []
    for name, values in zip(images.concept_names, torch.tensor(sample.concepts).float().T, strict=True):
        if _COLOUR_WORDS.search(name.lower()) or _explained(hues[values >= 0], values[values >= 0]) > _TOLD_BY_COLOUR:
            found.append(name)
    return found


def _hues(pixels: Tensor, count: int = 12) -> Tensor:
    """[N, count]: how each image's colourfulness is shared among the hues."""
    red, green, blue = pixels.flatten(2).unbind(1)
    chroma = torch.complex(red - (green + blue) / 2, (green - blue) * 0.75**0.5)
    bins = (chroma.angle() / (2 * torch.pi) * count).round().long() % count
    return F.normalize(torch.zeros(len(pixels), count).scatter_add(1, bins, chroma.abs()), p=1, dim=1, eps=1)


def _explained(rows: Tensor, values: Tensor) -> float:
    """R squared of ridge regression, with each row left out in turn."""
    if len(values) < 2 * rows.shape[1] or not values.var():
        return 0.0
    rows, values = rows - rows.mean(0), values - values.mean()
    hat = rows @ torch.linalg.solve(rows.T @ rows + 0.1 * torch.eye(rows.shape[1]), rows.T)
    return 1 - float(((values - hat @ values) / (1 - hat.diagonal())).square().mean() / values.square().mean())
