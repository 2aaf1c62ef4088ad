"""What a random sample of labels says about an accuracy."""

import bisect

from scipy.special import betaincinv

LEVEL = 0.95
MOST_LABELS = 1_000_000


def interval(right: float, labelled: int, skipped: int = 0, level: float = LEVEL) -> tuple[float, float]:
    """Clopper and Pearson's. The `skipped` images may be the hard ones, so it holds whatever their labels are."""
    tail, wrong = (1 - level) / 2, labelled - right
    low = betaincinv(right, wrong + skipped + 1, tail) if right else 0.0
    high = betaincinv(right + skipped + 1, wrong, 1 - tail) if wrong else 1.0
    return float(low), float(high)


def expected_width(labels: int, accuracy: float) -> float:
    low, high = interval(accuracy * labels, labels)
    return high - low


def labels_for_width(width: float, accuracy: float) -> int:
    """The fewest with which the interval around this accuracy is at most so wide."""
    counts = range(1, MOST_LABELS)
    return 1 + bisect.bisect_left(counts, True, key=lambda count: expected_width(count, accuracy) <= width)
