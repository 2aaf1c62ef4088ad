"""A graph of nearest neighbours, found in tiles and kept as a list of edges."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.cpu_products import quick_products

_TILE = 1024
_ONE_SIDED = 0.3  # the weight of an edge that only one of its ends has chosen


class NeighbourGraph:
    """Joins each row to its `count` nearest by cosine, about the rows' own mean. Memory is linear in the rows."""

    def __init__(self, features: Tensor, count: int) -> None:
        rows, self.count = len(features), max(0, min(count, len(features) - 1))
        unit, own = F.normalize(features - features.mean(0), dim=1), torch.arange(rows, device=features.device)
        nearest = []
        for start in range(0, rows, _TILE):
            with quick_products(unit.device):
                cosines = F.linear(unit[start : start + _TILE], unit)
            cosines.diagonal(start).fill_(-torch.inf)
            nearest.append(cosines.topk(self.count, dim=1).indices)
        starts, ends = own.repeat_interleave(self.count), torch.cat(nearest).flatten()
        edges, chosen = torch.cat([starts * rows + ends, ends * rows + starts]).unique(return_counts=True)
        self.starts, self.ends = edges // rows, edges % rows
        self.weights = torch.where(chosen == 2, 1.0, _ONE_SIDED).to(features.dtype)
        row_starts = torch.searchsorted(self.starts, torch.arange(rows + 1, device=features.device))
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
            self._matrix = torch.sparse_csr_tensor(row_starts, self.ends, self.weights, (rows, rows))
        self._degrees = self._matrix @ features.new_ones(rows, 1)

    def spread(self, values: Tensor, own_share: float, rounds: int = 10) -> Tensor:
        """Each row becomes a mean of its neighbours' results and its own value. A row with few edges keeps more."""
        if not self.count:
            return values
        own, result = self.count * own_share / (1 - own_share), values
        for _ in range(rounds):
            result = (self._matrix @ result).add_(values, alpha=own).div_(self._degrees + own)
        return result

    def agreement(self, labels: Tensor) -> float:
        """How often neighbours share a label, as Cohen's kappa: 0 by chance, and 1 always."""
        if not self.count:
            return 0.0
        alike = self.weights[labels[self.starts] == labels[self.ends]].sum() / self.weights.sum()
        chance = (labels.bincount() / len(labels)).square().sum()
        return float((alike - chance) / (1 - chance)) if chance < 1 else 1.0
