"""Chooses the few images that best stand for all those with a concept."""

import numpy as np

_CLEARLY, _MOST_CANDIDATES = 0.85, 300


def varied_examples(strength: np.ndarray, looks: np.ndarray, count: int) -> list[int]:
    """Rows that show the concept clearly, the most typical first. `strength` is 0 for "off" and 1 for "on".

    The strongest images would be near-copies, and the most unlike would be freaks. So each next image is the one that
    most resembles those that the earlier ones do not.
    """
    present = np.flatnonzero(strength >= 0.5)
    rows = present[strength[present] >= _CLEARLY][:_MOST_CANDIDATES]
    if len(rows) < 3 * count:
        rows = present[np.argsort(-strength[present], kind="stable")[: 3 * count]]
    likeness = looks[rows] @ looks[rows].T
    covered, chosen = np.full(len(rows), -1.0), list[int]()
    for _ in range(min(count, len(rows))):
        gains = np.maximum(likeness, covered).sum(1)
        gains[chosen] = -np.inf
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, likeness[chosen[-1]])
    return rows[chosen].tolist()
