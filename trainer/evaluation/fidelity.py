"""Paper 2's fidelity score (equation 10): how far two images agree on their strongest concepts."""

from typing import Any

import numpy as np

MOST_IMAGES = 10_000
_BLOCK = 1000


def fidelity(concepts: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Intersection over union of two images' top-k concepts, averaged over a class's pairs and then over classes.

    A collapsed model scores 1, so the same figure for pairs of different classes comes with it. The work grows with
    the square of the set, so a large one is scored on its first `MOST_IMAGES`, which packing made a random sample.
    """
    concepts, labels = concepts[:MOST_IMAGES], labels[:MOST_IMAGES]
    k = max(2, round(concepts.shape[1] / 10))
    sets = np.zeros(concepts.shape, np.float32)
    np.put_along_axis(sets, np.argsort(-concepts, axis=1, kind="stable")[:, :k], 1, axis=1)
    members = (labels[:, None] == np.unique(labels)).astype(np.float64)
    overlap = np.zeros((members.shape[1],) * 2)  # summed over the ordered pairs of each two classes
    for start in range(0, len(sets), _BLOCK):
        shared = (sets[start : start + _BLOCK] @ sets.T).astype(np.float64)
        overlap += members[start : start + _BLOCK].T @ (shared / (2 * k - shared)) @ members
    sizes = members.sum(0)
    same = overlap.diagonal()
    return {
        "fidelity_same_class": _mean_ratio(same - sizes, sizes * (sizes - 1)),
        "fidelity_different_class": _mean_ratio(overlap.sum(1) - same, sizes * (len(labels) - sizes)),
        "fidelity_k": k,
    }


def _mean_ratio(totals: np.ndarray, pairs: np.ndarray) -> float | None:
    return float((totals[pairs > 0] / pairs[pairs > 0]).mean()) if pairs.any() else None
