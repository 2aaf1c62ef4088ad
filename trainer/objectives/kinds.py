"""Moved to trainer.adaptation.kinds."""

import numpy as np

from trainer.adaptation import kinds


def some_of_each(labels: np.ndarray) -> np.ndarray:
    return kinds.some_of_each(labels, np.arange(len(labels)))
