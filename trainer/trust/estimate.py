"""From the signals to an estimate of the target's accuracy, with a 90% range."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from trainer.trust.signals import Signals

_POWERS = {"photos": 0.75, "far": 1.0, "trained": 1.35}
"""They put agreements on one scale. On photos it understates; trained features lean towards the model's answers."""
_MOST_LABELS = 40
"""Labels for training are no random sample, and cross-validation is not the model. So they never count for more."""
_FOLDS_LOSE = 0.1
"""Each fold does without some labels, so the model may be better by this much."""


class Estimate(NamedTuple):
    accuracy: float
    low: float
    high: float


class Fit(NamedTuple):
    """The accuracy is the agreement to some power, so the range widens as the agreement falls.

    `python -m benchmarks.trust.verdict` fits the powers.
    """

    middle: float = 0.91
    low: float = 1.75
    high: float = 0.18

    def estimate(self, signals: Signals, images: int) -> Estimate:
        agreement, slack = agreement_of(signals), slack_of(images)
        high = max(agreement**self.high, signals.text_model or 0)
        return Estimate(agreement**self.middle, max(0.0, agreement**self.low - slack), min(1.0, high + slack))


def agreement_of(signals: Signals) -> float:
    return signals.agreement ** _POWERS[signals.features]


def slack_of(images: int) -> float:
    """For the chance in so few images: about one standard error at an accuracy of a half."""
    return 0.01 + 0.5 / math.sqrt(images)


def with_labels(estimate: Estimate, accuracy: float, labels: int) -> Estimate:
    """Bayes' rule, with a cross-validated `accuracy`. The estimate is a vague prior, which the labels can overturn."""
    grid, count = np.linspace(0.0005, 0.9995, 1000), 1 / (1 / labels + 1 / _MOST_LABELS)
    weights = np.exp(count * (xlogy(accuracy, grid) + xlogy(1 - accuracy, 1 - grid)))
    weights /= 1 + ((grid - estimate.accuracy) / (estimate.high - estimate.low) * 2) ** 2
    middle, low, high = np.interp([0.5, 0.05, 0.95], weights.cumsum() / weights.sum(), grid).tolist()
    return Estimate(middle, low, min(1.0, high + _FOLDS_LOSE))


def harmless_confidence(confidence: float, estimate: Estimate) -> float:
    """The mean confidence nearest the estimate that is no worse than the model's own for any accuracy in the range."""
    least, most = min(confidence, 2 * estimate.high - confidence), max(confidence, 2 * estimate.low - confidence)
    return min(max(estimate.accuracy, least), most)
