"""The space that labelling works in: the parts of the features, weighted, with the target as spread as the source."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.statistics import balancing, mean_class_accuracy, ridge_answers

_NEARLY = 1.6
"""An inner part does nearly as well as the backbone's own features if its odds of error are within this factor."""
_ROWS_OF_DOUBT = 20
"""A target's spread is taken as if this many more of its rows had the source's."""


class Space:
    """Fitted to the source's rows of length 1 and their labels, and then to some of the target's. It reads no others.

    A part counts by how well it alone tells the source's classes, in rows that it was not fitted to.
    """

    def __init__(self, source: Tensor, labels: Tensor, widths: Sequence[int], last_block_only: bool = False) -> None:
        classes, parts = int(labels.max()) + 1, source.split(list(widths), 1)
        misses = torch.stack([ridge_answers(part, labels, classes) - F.one_hot(labels) for part in parts])
        self.errors = (misses.square().sum(2) * balancing(labels)).mean(1).clamp(min=1e-6)
        odds = self.errors / (1 - 1 / classes - self.errors).clamp(min=1e-3)
        self.is_far = len(odds) > 1 and bool(odds[1:].min() < _NEARLY * odds[0])
        """Whether the backbone's last blocks, which know what web photos show, add little to an inner one."""
        # With hundreds of kinds every error is near chance, and only the odds show that one part is far better.
        losses = self.errors if self.is_far else odds
        self.weights = (losses.min() / losses).square().clamp(min=1e-3)
        if last_block_only:
            self.weights = F.pad(self.weights.new_ones(1), (0, len(widths) - 1), value=1e-3)
        spreads = torch.stack([part.var(0, correction=0).sum().sqrt().clamp(min=1e-6) for part in parts])
        self.scales = (self.weights / self.weights.norm() / spreads).repeat_interleave(labels.new_tensor(widths))
        """Of each dimension. They give the source a total variance of 1."""
        self.width = sum(float(weight) ** 2 * width for weight, width in zip(self.weights, widths, strict=True))
        """How many dimensions count, in effect."""
        self.centre = self.target_centre = source.mean(0)
        self.stretch, self.axes, self._kept = torch.ones_like(self.centre), self.scales.diag(), widths[0]

    def held_out_accuracy(self, source: Tensor, kinds: Tensor, classes: Tensor) -> float:
        """A probe's mean class accuracy on the source, with each row left out in turn. `classes` are the kinds'."""
        answers = ridge_answers(self.of_source(source), kinds, len(classes)).argmax(1)
        return mean_class_accuracy(classes[answers], classes[kinds])

    def meet(self, source: Tensor, target: Tensor) -> None:
        """Keeps the directions in which the two domains vary most: as many as the backbone's own features have."""
        self.target_centre, variance = target.mean(0), source.var(0, correction=0) + 1e-12
        theirs = len(target) * target.var(0, correction=0) + _ROWS_OF_DOUBT * variance
        self.stretch = (variance * (len(target) + _ROWS_OF_DOUBT) / theirs).sqrt()
        if self._kept < len(self.scales):
            rows = torch.cat([source - self.centre, self._standardised(target)]) * self.scales
            self.axes = self.scales[:, None] * torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -self._kept :]

    def of_source(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) @ self.axes

    def of_target(self, rows: Tensor) -> Tensor:
        """Its mean stays where it is, since how far that is a shift depends on the classes' shares."""
        return self._standardised(rows) @ self.axes

    def _standardised(self, target: Tensor) -> Tensor:
        return (target - self.target_centre) * self.stretch + self.target_centre - self.centre
