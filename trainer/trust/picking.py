"""Picks the rows that best stand for the others, where rows that the model is unsure of count most.

The least confident rows alone are often oddities that are all alike, and their labels can pull a whole class astray.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.neighbours import NeighbourGraph

_NEIGHBOURS, _OWN_SHARE = 10, 0.2
_NARROWNESS = 4
"""The power of the cosine by which one row stands for another."""
_WEIGHT_WHEN_SURE = 0.05
_TILE = 1024


def pick(features: Tensor, probabilities: Tensor, count: int, labelled: int = 0) -> list[int]:
    """The best first, by greedy facility location. The first `labelled` rows count as picked already."""
    graph = NeighbourGraph(features, min(_NEIGHBOURS, len(features) // count))
    # After smoothing, rows are alike as far as a label would spread from one to the other.
    smooth = _unit(graph.spread(_unit(features), _OWN_SHARE))
    likeliest = graph.spread(probabilities, _OWN_SHARE).topk(2).values
    weights = (1 - likeliest[:, 0] + likeliest[:, 1] + _WEIGHT_WHEN_SURE)[labelled:]
    known, rows = smooth[:labelled], smooth[labelled:]
    likeness = _likeness(rows, rows)
    covered = F.pad(_likeness(rows, known), (0, 1)).amax(1)

    def gains_from(some: Tensor) -> Tensor:
        """What each candidate would add to the cover of these rows."""
        parts = (weights[tile] @ likeness[tile].sub_(covered[tile, None]).relu_() for tile in some.split(_TILE))
        return sum(parts, torch.zeros(len(rows)))

    gains, picked = gains_from(torch.arange(len(rows))), []
    for _ in range(min(count, len(rows))):
        best = int(gains.argmax())
        picked.append(labelled + best)
        nearer = torch.nonzero(likeness[:, best] > covered)[:, 0]
        gains -= gains_from(nearer)
        covered[nearer] = likeness[nearer, best]
        gains += gains_from(nearer)
        gains[best] = -torch.inf
    return picked


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows - rows.mean(0), dim=1)


def _likeness(rows: Tensor, others: Tensor) -> Tensor:
    return (rows @ others.T).relu_().pow_(_NARROWNESS)
