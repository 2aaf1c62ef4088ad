"""Draws each image's own parameters for a view. Loaders only apply them, so all loaders make the same views."""

from dataclasses import dataclass

import numpy as np

from data_shards.randomness import Draws
from data_shards.view import Colours, RestyledView, View

LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([LUMA, [0.5959, -0.2746, -0.3213], [0.2115, -0.5227, 0.3112]])
_FROM_YIQ = np.linalg.inv(_TO_YIQ)
_CROP_ATTEMPTS = 10
_NOISE_GRIDS = (4, 8, 16)


@dataclass(frozen=True)
class Colour:
    """Jitter and greyscale: `clip(bright @ matrix + lift * mean luma of bright)`, where `bright = clip(gain * rgb)`.

    `active` is false where that changes nothing.
    """

    active: np.ndarray
    gain: np.ndarray
    matrix: np.ndarray
    lift: np.ndarray


@dataclass(frozen=True)
class ViewPlan:
    """The parameters of one view, a row for each image. A step that the view never takes is None."""

    view: View
    boxes: np.ndarray
    """int64 [B, 4]: left, top, width and height of the crop."""
    flip: np.ndarray | None
    warp: np.ndarray | None
    """float32 [B, 2, 3]: from a place in the result to a place in the crop, both from -1 to 1."""
    colour: Colour | None
    sigma: np.ndarray | None
    """float32 [B]: the blur's standard deviation, or 0."""
    kernels: np.ndarray | None = None
    """float32 [B, 3 out, 3 in, 3, 3]: the random convolution, or zeros."""
    noise: list[np.ndarray] | None = None
    """For each scale, float32 [B, 3, cells, cells] in units of the image's spread, or zeros."""
    erased: np.ndarray | None = None
    """int64 [B, 2, 2]: where the hidden square starts and ends, across and then down, in pixels of the result."""
    palette: np.ndarray | None = None
    """float32 [B, 4, 3]: the restyled colour is `clip(rgb @ palette[:3] + palette[3])`."""

    @property
    def only_crops(self) -> bool:
        steps = self.flip, self.warp, self.colour, self.sigma, self.kernels, self.noise, self.erased, self.palette
        return all(step is None for step in steps)


def plan_view(view: View, sizes: np.ndarray, draws: Draws) -> ViewPlan:
    """Plans a view of images with these widths and heights."""
    sigma = None
    if view.blur:
        sigma = (draws.between("sigma", *view.blur_sigma) * draws.chance("blur", view.blur)).astype(np.float32)
    return ViewPlan(
        view,
        _resized_crop_boxes(view.scale, view.ratio, sizes, draws) if view.scale else _crop_boxes(view, sizes, draws),
        draws.chance("flip", view.flip) if view.flip else None,
        _warps(view, draws) if view.warps else None,
        _colours(view, draws) if view.jitter or view.greyscale else None,
        sigma,
        _kernels(view, draws) if view.convolve else None,
        _noise(view, draws) if view.noise else None,
        _erased_squares(view, draws) if view.erase else None,
        _palettes(*view.colours, view.tint, draws) if isinstance(view, RestyledView) and view.colours else None,
    )


def _placed(extents: np.ndarray, sizes: np.ndarray, draws: Draws | None) -> np.ndarray:
    slack = sizes - extents
    corners = slack // 2 if draws is None else draws.uniform("corner", 2) * (slack + 1)
    return np.concatenate([corners, extents], axis=1).astype(np.int64)


def _crop_boxes(view: View, sizes: np.ndarray, draws: Draws) -> np.ndarray:
    whole = sizes if view.squash else sizes.min(axis=1, keepdims=True).repeat(2, axis=1)
    return _placed(np.rint(whole * view.crop_fraction).clip(min=1), sizes, draws if view.random_crop else None)


def _resized_crop_boxes(
    scale: tuple[float, float], ratio: tuple[float, float], sizes: np.ndarray, draws: Draws
) -> np.ndarray:
    """The distribution of torchvision's RandomResizedCrop: the first of ten attempts that fits, else the centre."""
    area = sizes.prod(axis=1, keepdims=True) * (
        scale[0] + (scale[1] - scale[0]) * draws.uniform("area", _CROP_ATTEMPTS)
    )
    aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws.uniform("aspect", _CROP_ATTEMPTS)
    attempts = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2)))
    fits = ((attempts >= 1) & (attempts <= sizes[:, None])).all(axis=2)
    boxes = _placed(attempts[np.arange(len(sizes)), fits.argmax(axis=1)], sizes, draws)
    if (failed := ~fits.any(axis=1)).any():
        widest = np.rint(sizes[failed, ::-1] * [ratio[1], 1 / ratio[0]]).clip(min=1)
        boxes[failed] = _placed(np.minimum(sizes[failed], widest), sizes[failed], None)
    return boxes


def _warps(view: View, draws: Draws) -> np.ndarray:
    """The inverse of: shear, then rotate and zoom about the centre, then shift."""
    spans = [np.radians(view.rotate), np.radians(view.shear), view.zoom, 2 * view.translate, 2 * view.translate]
    angle, shear, zoom, across, down = ((2 * draws.uniform("warp", 5) - 1) * spans).T
    if isinstance(view, RestyledView):
        angle = angle + np.floor(draws.between("turn", 0, view.turns)) * 2 * np.pi / view.turns
        zoom = (1 + zoom) * np.exp(draws.between("magnify", *np.log(view.magnify))) - 1
    cos, sin, slant = np.cos(angle) / (1 + zoom), np.sin(angle) / (1 + zoom), np.tan(shear)
    rows = [(cos - slant * sin, sin + slant * cos), (-sin, cos)]
    return np.array([[x, y, -x * across - y * down] for x, y in rows], np.float32).transpose(2, 0, 1).copy()


def _colours(view: View, draws: Draws) -> Colour:
    jittered, grey = draws.chance("jitter", view.jitter), draws.chance("greyscale", view.greyscale)

    def factor(purpose: str, strength: float) -> np.ndarray:
        return np.where(jittered, draws.between(purpose, max(0, 1 - strength), 1 + strength), 1)

    contrast, saturation = factor("contrast", view.contrast), factor("saturation", view.saturation) * ~grey
    angle = 2 * np.pi * draws.between("hue", -view.hue, view.hue) * jittered
    # In YIQ, saturation scales the two colour axes and hue turns them.
    in_yiq = np.zeros((len(angle), 3, 3))
    in_yiq[:, 0, 0] = 1
    in_yiq[:, 1, 1] = in_yiq[:, 2, 2] = saturation * np.cos(angle)
    in_yiq[:, 1, 2] = saturation * np.sin(angle)
    in_yiq[:, 2, 1] = -in_yiq[:, 1, 2]
    matrix = contrast[:, None, None] * (_FROM_YIQ @ in_yiq @ _TO_YIQ)
    active = jittered | grey
    matrix[~active] = np.eye(3)  # exactly, so that an image's pixels do not depend on its neighbours in the batch
    parts = factor("brightness", view.brightness), matrix.transpose(0, 2, 1), 1 - contrast
    return Colour(active, *(np.ascontiguousarray(part, np.float32) for part in parts))


def _palettes(own: Colours, wanted: Colours, tint: float, draws: Draws) -> np.ndarray:
    mixing, shift, stretch = np.split(tint * (2 * draws.uniform("tint", 13) - 1), [9, 12], axis=1)
    standard = (np.eye(3) + mixing.reshape(-1, 3, 3)) * np.exp(stretch)[:, None]
    matrix = standard / np.array(own.spread)[:, None] * wanted.spread
    offset = shift * wanted.spread + wanted.mean - np.array(own.mean) @ matrix
    return np.concatenate([matrix, offset[:, None]], axis=1).astype(np.float32)


def _kernels(view: View, draws: Draws) -> np.ndarray:
    """Half of them have only the middle tap, and so change nothing but the colours."""
    kernels = (2 * draws.uniform("kernel", 81) - 1).reshape(-1, 3, 3, 3, 3)
    kernels[draws.chance("pointwise", 0.5)] *= np.outer([0, 1, 0], [0, 1, 0])
    kernels[~draws.chance("convolve", view.convolve)] = 0
    return kernels.astype(np.float32)


def _noise(view: View, draws: Draws) -> list[np.ndarray]:
    strength = draws.between("noise strength", 0, 2) * draws.chance("noise", view.noise)
    grids = []
    for cells in _NOISE_GRIDS:
        own = draws.within("noise", str(cells))
        colour = (strength * own.between("weight", 0, 1))[:, None] * (0.5 + own.uniform("colour", 3))
        field = 2 * own.uniform("field", cells**2) - 1
        grids.append((colour[:, :, None] * field[:, None]).reshape(-1, 3, cells, cells).astype(np.float32))
    return grids


def _erased_squares(view: View, draws: Draws) -> np.ndarray:
    side = np.rint(draws.between("erased side", 0, view.erase * view.size))[:, None]
    start = np.floor(draws.uniform("erased corner", 2) * (view.size - side + 1))
    return np.stack([start, start + side], axis=2).astype(np.int64)
