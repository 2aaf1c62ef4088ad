"""Whether a batch of images could be a random sample of what the audited ones were drawn from.

It compares their mean features, by Bai and Saranadasa's test (1996). That needs no single image's features, and the
batch only as a running sum.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy.special import fdtrc

FEWEST_IMAGES = 10
FALSE_ALARMS = 0.01


class Reference(NamedTuple):
    """Of the audited images' features."""

    images: int
    mean: list[float]
    variance: float
    """The trace of their covariance."""
    dimensions: float
    """That squared, over the trace of the covariance's square: how many directions they really vary in."""

    @classmethod
    def of(cls, features: np.ndarray) -> Self | None:
        if (count := len(features)) < FEWEST_IMAGES:
            return None
        rows = features.astype(np.float64) - features.mean(0, dtype=np.float64)
        products = (rows.T @ rows if count > rows.shape[1] else rows @ rows.T) / (count - 1)
        variance = max(float(products.trace()), 1e-12)
        # Sampling noise adds to the squares, and is taken off again.
        squares = ((products**2).sum() - variance**2 / (count - 1)) * (count - 1) ** 2 / ((count - 2) * (count + 1))
        dimensions = variance**2 / max(float(squares), variance**2 / rows.shape[1])
        return cls(count, features.mean(0, dtype=np.float64).round(7).tolist(), variance, dimensions)

    def p_value(self, mean: np.ndarray, images: int) -> float:
        """The chance that so many images of the same kind have a mean at least this far away."""
        by_chance = self.variance * (1 / images + 1 / self.images)
        ratio = float(((mean - self.mean) ** 2).sum()) / by_chance
        return float(fdtrc(self.dimensions, self.dimensions * (self.images - 1), ratio))
