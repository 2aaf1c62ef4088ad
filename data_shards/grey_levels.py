"""Measures the values of deep images, and finds the one scale on which a set of them becomes 8-bit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_shards.conversion import Levels

# From a quarter of its range on, a set is taken to use all 16 bits.
_WHITES = tuple(2**bits - 1 for bits in (*range(8, 15), 16))
_LEAST_SHARE = 1 / 8
_ODD_IMAGES = 0.01
# What programs write for "no data": nines, the ends of a type of integer, or a float beyond any measurement.
_FILL_SIZES = {
    *(10**digits - 1 for digits in range(3, 10)),
    *(2**bits - k for bits in (15, 16, 31, 32) for k in (0, 1)),
}
_HUGE = 1e19
_FAR = 8


class Span(NamedTuple):
    """The values of an image or a set, without outliers."""

    darkest: float
    brightest: float
    is_whole: bool

    @staticmethod
    def of_image(values: np.ndarray) -> "Span | None":
        """Hot and dead pixels, lines of them and fills for missing data do not count. None if nothing else is left."""
        known = values[np.isfinite(values)] if values.dtype.kind == "f" else values
        while (fill := _fill(known)) is not None:
            values, known = np.where(values == fill, np.float32("nan"), values), known[known != fill]
        if not known.size:
            return None
        if min(values.shape[:2]) <= 2:
            low, high = float(known.min()), float(known.max())
        else:
            # What a whole block of 2 x 2 pixels reaches is part of the picture, however small. So is any common value.
            blocks = values[:-1, :-1], values[:-1, 1:], values[1:, :-1], values[1:, 1:]
            lows, highs = (pick(pick(*blocks[:2]), pick(*blocks[2:])) for pick in (np.maximum, np.minimum))
            whole = np.isfinite(lows) & np.isfinite(highs)
            low, high = np.quantile(
                known.ravel()[:: known.size // 4096 | 1].astype(float), (0.1, 0.9), method="nearest"
            )
            low, high = lows[whole].astype(float).min(initial=low), highs[whole].astype(float).max(initial=high)
            low, high = _near(known, low, high)
        return Span(low, high, known.dtype.kind != "f" or not (known % 1).any())

    @staticmethod
    def of_set(spans: Sequence["Span"] | np.ndarray) -> "Span":
        """One image in a hundred may lie far outside."""
        darkest, brightest, is_whole = np.asarray(spans, np.float64).T
        low = np.quantile(darkest, _ODD_IMAGES, method="lower")
        high = np.quantile(brightest, 1 - _ODD_IMAGES, method="higher")
        return Span(*_near(np.concatenate([darkest, brightest]), low, high), bool(is_whole.all()))

    def levels(self) -> Levels:
        """The usual scale that the values lie on, unless they would use too little of it."""
        usual = (1,) if self.brightest <= 1 else _WHITES if self.is_whole else ()
        white = next((white for white in usual if self.darkest >= 0 and self.brightest <= white), None)
        spread = self.brightest - self.darkest
        if white and not 0 < spread < _LEAST_SHARE * white:
            return 0.0, float(white)
        return self.darkest, self.darkest + (spread or max(1, abs(self.darkest)))

    def fits(self, levels: Levels) -> bool:
        """Whether the values are neither nearly black on a scale, nor far beyond its white."""
        black, white = levels
        return _LEAST_SHARE <= (self.brightest - black) / (white - black) <= 2


def _fill(known: np.ndarray) -> np.generic | None:
    """The lowest or highest value, if it is repeated and lies too far from the rest to have been measured."""
    for end in (known.min(), known.max()) if known.size else ():
        value = float(end)
        is_usual = abs(value) in _FILL_SIZES or abs(value) > _HUGE
        if not (is_usual or value < 0) or (rest := known[known != end]).size > known.size - 2:
            continue
        low, high = (float(rest.min()), float(rest.max())) if rest.size else (0, 0)
        if low == high:  # a plain white may be real
            is_fill = is_usual and not 0 < value < _HUGE
        elif value < low:
            is_fill = value < 0 and low - value > (high - low) * (1 / _FAR if is_usual else _FAR)
        else:
            is_fill = is_usual and value - high > high - low
        if is_fill:
            return np.asarray(end).flat[0]
    return None


def _near(values: np.ndarray, low: float, high: float) -> tuple[float, float]:
    """The extremes of the values that lie within half the distance from `low` to `high` of these two."""
    margin = np.float64(high - low) / 2
    near = values[(values >= low - margin) & (values <= high + margin)]
    return float(near.min()), float(near.max())


def to_8_bits(values: np.ndarray, levels: Levels) -> np.ndarray:
    """uint8 of the same shape. Values beyond the levels are clipped, and NaN is black."""
    black, white = levels
    scaled: np.ndarray = values.astype(np.float32 if values.dtype.itemsize <= 2 else np.float64)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.rint(np.nan_to_num(scaled.clip(0, 255, out=scaled), copy=False), out=scaled).astype(np.uint8)
