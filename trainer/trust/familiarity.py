"""How unlike every class an image is, by its backbone features. A head that was never taught "none" cannot tell."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.discretion import blurred_means
from trainer.adaptation.statistics import class_sums

_TYPICAL, _PRIOR, _USUAL = 0.6, 2.0, 0.95


class Familiarity(NamedTuple):
    centres: Tensor
    """[classes, D]: the mean of each class's direction in the source and its direction in the target."""
    edge: Tensor
    """The likeness that 95% of the run's own images reach."""
    spread: Tensor

    @classmethod
    def of(cls, source: Tensor, labels: Tensor, target: Tensor, answers: Tensor, classes: int, ids: np.ndarray) -> Self:
        """From rows of length 1. The target may hold unknown classes, so only a class's most source-like rows count.

        `ids` are the images' hashes.
        """
        ours = F.normalize(blurred_means(source, labels, classes, ids), dim=1)
        likeness, typical = (target * ours[answers]).sum(1), torch.zeros(len(target), dtype=torch.bool)
        for answer in answers.unique():
            own = answers == answer
            typical |= own & (likeness >= likeness[own].quantile(1 - _TYPICAL))
        theirs = F.normalize(class_sums(target[typical], answers[typical], classes) + _PRIOR * ours, dim=1)
        centres = (ours + theirs) / 2
        best = ((target if len(target) > 1 else source) @ centres.T).amax(1)
        return cls(centres, best.quantile(1 - _USUAL), best.std().clamp(min=1e-4))

    def unfamiliar(self, unit: Tensor) -> Tensor:
        """From 0 to 1, and over 0.5 for an image that is stranger than 95% of the run's own."""
        return ((self.edge - (unit.cpu() @ self.centres.T).amax(1)) / self.spread).sigmoid()
