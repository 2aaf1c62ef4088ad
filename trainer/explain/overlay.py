"""Draws a concept's map on the user's own image, whatever part of it the model's view takes."""

import numpy as np
from PIL import Image
from scipy.ndimage import binary_erosion

from data_shards import View
from data_shards.loaders.view_plan import plan_view
from data_shards.randomness import Draws
from trainer.explain.concept_maps import marked

_OUTLINE, _GLOW, _SHADE = np.array([255, 214, 10]), np.array([255, 120, 0]), np.array([12, 18, 36])
_SHADED, _UNSEEN, _BRIGHTEST_GLOW = 0.55, 0.85, 0.4


def fitted(image: Image.Image, side: int) -> Image.Image:
    """The whole image, with this as its longer side."""
    width, height = (max(1, round(length * side / max(image.size))) for length in image.size)
    return image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)


def seen_box(image: Image.Image, view: View) -> np.ndarray:
    """Left, top, right and bottom of what the model sees, as shares of the image's width and height."""
    draws = Draws((0, "eval", "view", "eval"), np.arange(1))
    left, top, width, height = plan_view(view, np.array([image.size], np.int32), draws).boxes[0]
    return np.array([left, top, left + width, top + height]) / (image.size * 2)


def overlay(image: Image.Image, view: View, concept_map: np.ndarray, side: int) -> Image.Image:
    """The marked part is outlined, and glows where it counts most. The rest is dimmed, most where it was cropped."""
    picture = fitted(image, side)
    box = seen_box(image, view) * (picture.size * 2)
    (left, top), (right, bottom) = np.floor(box[:2]).astype(int), np.ceil(box[2:] - 1e-6).astype(int)
    seen = np.s_[top:bottom, left:right]
    strength, inside = np.zeros(picture.size[::-1]), np.zeros(picture.size[::-1], bool)
    strength[seen] = Image.fromarray(concept_map).resize(strength[seen].shape[::-1], Image.Resampling.BILINEAR)
    inside[seen] = marked(strength[seen])
    shade = np.full(strength.shape, _UNSEEN)
    shade[seen] = _SHADED

    pixels = np.asarray(picture, float)
    glowing = pixels + (_GLOW - pixels) * _BRIGHTEST_GLOW * strength[..., None] ** 2
    pixels = np.where(inside[..., None], glowing, pixels + (_SHADE - pixels) * shade[..., None])
    pixels[inside & ~binary_erosion(inside, iterations=max(2, side // 160))] = _OUTLINE
    return Image.fromarray(pixels.round().astype(np.uint8))
