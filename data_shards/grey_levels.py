"""The rule by which values of any depth become 8 bits. It sees one image, so packing and prediction agree."""

import numpy as np

# From a quarter of its range on, an image is taken to use all 16 bits.
_WHITES = tuple(2**bits - 1 for bits in (*range(8, 15), 16))
_FEWEST_LEVELS = 32


def to_8_bits(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns uint8 of the same shape, and whether that took another range than 0 to 65,535, or 0 to 1 for floats."""
    is_float = values.dtype.kind == "f"
    finite = values[np.isfinite(values)] if is_float else values
    darkest, brightest = (finite.min().item(), finite.max().item()) if finite.size else (0, 0)
    if is_float:
        values = np.nan_to_num(values, nan=darkest, neginf=darkest, posinf=brightest)

    if white := _white_level(values, darkest, brightest):
        scaled = np.rint(values.astype(np.float32) * (255 / white)).astype(np.uint8)
        if np.ptp(scaled) >= _FEWEST_LEVELS or len(np.unique(scaled)) == len(np.unique(values)):
            return scaled, white != (1 if is_float else _WHITES[-1])
    # In float64, which holds every int32 and the distance between any two float32.
    stretched = (values.astype(np.float64) - darkest) * (255 / ((brightest - darkest) or 1))
    return np.rint(stretched).astype(np.uint8), True


def _white_level(values: np.ndarray, darkest: float, brightest: float) -> int | None:
    """The white of the usual scale that the values lie on, if they lie on one."""
    if darkest < 0:
        return None
    if values.dtype.kind == "f":
        if brightest <= 1:
            return 1
        if (values % 1).any():
            return None
    return next((white for white in _WHITES if brightest <= white), None)
