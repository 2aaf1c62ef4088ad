"""Cuts a concept's place out of an image, and says in a few words what such crops have in common."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from data_shards import View
from trainer.explain.overlay import seen_box

_SIDE = 0.4
"""Of the model's view."""
_HUES = {15: "red", 45: "orange", 70: "yellow", 170: "green", 250: "blue", 300: "purple", 345: "pink", 361: "red"}


def crop(image: Image.Image, view: View, place: np.ndarray, side: int) -> Image.Image:
    """`place` is across and down in the model's view, from 0 to 1."""
    start, end = seen_box(image, view).reshape(2, 2) * image.size
    centre, half = place.clip(_SIDE / 2, 1 - _SIDE / 2), _SIDE / 2
    corners = np.concatenate([start + (end - start) * (centre + offset) for offset in (-half, half)])
    return image.resize((side, side), Image.Resampling.BICUBIC, tuple(corners.clip(0, image.size * 2)))


def described(crops: Sequence[Image.Image], places: np.ndarray, classes: Sequence[str]) -> str:
    """A name that needs no text model, from the crops' colour, where they lie and the classes that lean on them."""
    middles = np.concatenate([np.asarray(own.resize((5, 5)))[1:4, 1:4].reshape(-1, 3) for own in crops])
    hue, saturation, value = colorsys.rgb_to_hsv(*np.median(middles, 0) / 255)
    shade = "dark" if value < 0.4 else "pale" if value > 0.75 and saturation < 0.3 else ""
    colour = (
        next(name for end, name in _HUES.items() if 360 * hue < end) if saturation > 0.15 else "" if shade else "grey"
    )
    where = "part" if np.median(np.abs(2 * places - 1).max(1)) < 0.7 else "edge or background"
    return " ".join(filter(None, [shade, colour, where, classes and f"of {' and '.join(classes[:2])}"]))  # type: ignore[list-item]
