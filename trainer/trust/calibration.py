"""Makes a model's confidence mean its chance of being right, and measures how far it does."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import softmax

from trainer.trust.estimate import Estimate, harmless_confidence

_BINS, _WIDEST = 15, 3.0


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error of the top answer, over 15 bins of equal width."""
    confidence, right = probabilities.max(1).astype(np.float64), probabilities.argmax(1) == labels
    bins = np.minimum((confidence * _BINS).astype(np.int64), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(labels))


def temperature_from_labels(logits: np.ndarray, labels: np.ndarray) -> float:
    """Makes the mean confidence the accuracy on this random sample, which is taken to be neither 0 nor 1."""
    return temperature_for(logits, ((logits.argmax(1) == labels).sum() + 0.5) / (len(labels) + 1))


def temperature_from_estimate(logits: np.ndarray, estimate: Estimate) -> float:
    """1 if the mean confidence is in the estimate's range, since the model may then know better."""
    confidence = float(softmax(logits.astype(np.float64), axis=1).max(1).mean())
    aim = harmless_confidence(confidence, estimate)
    return 1.0 if aim == confidence else temperature_for(logits, max(aim, 1.2 / logits.shape[1]))


def temperature_for(logits: np.ndarray, accuracy: float) -> float:
    """The divisor of the logits, from 0.05 to 20, with which the mean confidence comes nearest to `accuracy`."""

    def excess(log_temperature: float) -> float:
        return softmax(logits.astype(np.float64) / np.exp(log_temperature), axis=1).max(1).mean() - accuracy

    if excess(-_WIDEST) <= 0 or excess(_WIDEST) >= 0:
        return float(np.exp(_WIDEST if excess(_WIDEST) >= 0 else -_WIDEST))
    return float(np.exp(brentq(excess, -_WIDEST, _WIDEST, xtol=1e-6)))
