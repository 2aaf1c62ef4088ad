"""Weak-to-strong consistency: a teacher's answers on a weak view supervise the student on a strong one."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import sum_over_ranks
from trainer.objectives.supervised import at_least_float32


class RunningMeans(nn.Module):
    """The mean of each group's rows over all ranks, with older steps counting less and less.

    Rows are only summed during a step, so every micro-batch sees the same means, and `update` is one message.
    """

    totals: Tensor
    pending: Tensor

    def __init__(self, groups: int, width: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        # The last column is the groups' weight.
        self.register_buffer("totals", torch.zeros(groups, width + 1))
        self.register_buffer("pending", torch.zeros(groups, width + 1), persistent=False)

    @torch.no_grad()
    def add(self, rows: Tensor, groups: Tensor, counted: Tensor | None = None) -> None:
        """Add each of `rows` [N, width] to its group, or only those where `counted` is true."""
        members = groups == torch.arange(len(self.totals), device=groups.device)[:, None]
        if counted is not None:
            members &= counted
        # A product, since index_add_ sums in a different order each time on a GPU.
        with torch.autocast(rows.device.type, enabled=False):
            self.pending += members.to(self.pending) @ F.pad(rows.to(self.pending), (0, 1), value=1)

    def update(self) -> None:
        # A group that the step did not meet keeps its past, or a rare class's would fade to nothing.
        step = sum_over_ranks(self.pending)
        self.totals.mul_(1 - self.rate * (step[:, -1:] > 0).to(step.dtype)).add_(step)
        self.pending.zero_()

    @property
    def seen(self) -> Tensor:
        return self.totals[:, -1] > 0

    @property
    def means(self) -> Tensor:
        """[groups, width]; zeros for a group that has had no row."""
        return self.totals[:, :-1] / self.totals[:, -1:].clamp(min=1e-12)


class PseudoLabels(NamedTuple):
    labels: Tensor
    confident: Tensor


def pseudo_labels(logits: Tensor, shares: Tensor, balance: float, threshold: float | Tensor) -> PseudoLabels:
    """The teacher's classes, leaning away from those that it predicts more often on the target than on the source.

    `shares` [2, classes] holds its mean prediction on the source and on the target. No class's odds are changed by
    more than the factor `balance`, so this settles only doubtful images. It draws them to absent classes too.
    """
    source, target = shares + 1e-6
    correction = (source / target).clamp(1 / balance, balance).log()
    confidence, labels = (at_least_float32(logits) + correction).softmax(1).max(1)
    return PseudoLabels(labels, confidence >= threshold)


def class_consistency(logits: Tensor, teacher: PseudoLabels) -> Tensor:
    """Doubtful rows count as 0, so the term grows as the teacher gets surer."""
    return (F.cross_entropy(at_least_float32(logits), teacher.labels, reduction="none") * teacher.confident).mean()


def concept_consistency(logits: Tensor, probabilities: Tensor, confident: Tensor) -> Tensor:
    logits = at_least_float32(logits)
    return F.binary_cross_entropy_with_logits(logits, probabilities.to(logits.dtype), confident[:, None])
