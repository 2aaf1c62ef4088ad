"""Labels one block of target rows, by the objective in docs/methods.md. Only the source's statistics come into it."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.neighbours import NeighbourGraph
from trainer.adaptation.statistics import balancing, class_means, class_sums, fit_probe

_TRUSTED = 0.7
"""Of the way from chance to naming every shot."""
_HEAVIEST_SHOT = 10
"""In source images."""


@dataclass(frozen=True)
class Constants:
    """docs/results.md names the tasks that chose them."""

    probe_c: float = 20.0
    """scikit-learn's C, for features with a total variance of 1."""
    sharpness: float = 30.0
    """Logits for a typical squared distance from a class's centre."""
    shrinkage: float = 0.5
    """Of a covariance, towards a sphere."""
    anchor: float = 5.0
    """How many target images a class's source mean is worth."""
    neighbours: int = 10
    drift: float = 0.125
    """How far the shares may leave the expected ones, as a part of the most that they could, for those to stand."""
    cut: float = 0.08
    """Labels that lower the neighbours' agreement by more than this cut through clusters."""
    least_distance: float = 0.05
    """Under this the classes have not moved, and the source's labels know best."""
    few_images: int = 50
    """A target of this size has half the say, and the teachers the rest."""
    rounds: int = 3


class Hints(NamedTuple):
    """A teacher's view of some target images."""

    probabilities: Tensor
    features: Tensor
    weight: float = 1.0
    """The power to which its probabilities multiply the probe's."""
    fills_in: bool = False
    """It counts only as far as the frozen features leave the target without clusters."""


Teacher = Callable[[ImageSet], Hints]
"""All ranks ask it about the same images."""


class Shots(NamedTuple):
    """Labelled rows of the target, which are the last of each block."""

    rows: Tensor
    labels: Tensor


class Source:
    """What labelling needs of the labelled rows, whose features are centred and have a total variance near 1."""

    def __init__(self, rows: Tensor, labels: Tensor, classes: int, constants: Constants, shots: Shots | None = None):
        self.classes, self.constants, self.shots = classes, constants, shots
        self.counts, weights = labels.bincount(minlength=classes), balancing(labels).to(rows)
        self.expected_shares = _shares(self.counts.where(self.counts > 0, len(rows) / classes).sqrt()).to(rows)
        """Halfway from its own to even ones: a target may be drawn as the source was, or be a balanced test set."""
        self.means = class_means(rows, labels, classes)
        residuals = rows - self.means[labels]
        self.scatter, self.shift, self.trust = residuals.T @ residuals, torch.zeros_like(rows[0]), 1.0
        self.weight, self.bias = fit_probe(rows, labels, classes, constants.probe_c, weights)
        if shots is not None:
            self._take_in(shots, rows, labels, weights)

    def _take_in(self, shots: Shots, rows: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Labelled target rows show the shift, and how far the source can be trusted."""
        is_shared = self.counts[shots.labels] > 0
        self.shift = (shots.rows - self.means[shots.labels])[is_shared].sum(0) / (is_shared.sum() + 1)
        moved = shots.rows - self.shift
        self.trust = trust_in(self.logits(moved[is_shared]), shots.labels[is_shared])
        own = balancing(shots.labels).to(rows) * max(1, min(len(rows) / len(moved), _HEAVIEST_SHOT))
        joined = torch.cat([rows, moved]), torch.cat([labels, shots.labels])
        self.weight, self.bias = fit_probe(
            *joined, self.classes, self.constants.probe_c, torch.cat([weights * self.trust, own])
        )
        anchor = self.trust * self.constants.anchor * (self.counts > 0)
        sums = anchor[:, None] * self.means + class_sums(moved, shots.labels, self.classes)
        self.means = sums / (anchor + shots.labels.bincount(minlength=self.classes)).clamp(min=1e-9)[:, None]

    def logits(self, rows: Tensor) -> Tensor:
        return torch.addmm(self.bias, rows, self.weight)


def trust_in(scores: Tensor, labels: Tensor) -> float:
    """From near 0 for a teacher that names these rows by chance, to 1 for one that gets most of the way."""
    chance = 1 / scores.shape[1]
    right = (float((scores.argmax(1) == labels).sum()) + 1) / (len(labels) + 1)
    return min(1.0, max(0.1, (right - chance) / (1 - chance) / _TRUSTED)) ** 4


class Labelling(NamedTuple):
    probabilities: Tensor
    shift: Tensor
    """How far the block lies from the source, at its own class shares. A few rows' mistakes pass for a shift, so
    theirs is taken only in part."""
    distance: float
    """How far the classes have moved, squared, in units of their own spread."""


class Block:
    """Target rows with their teachers' hints. Where the source has shots, the hints end with theirs."""

    def __init__(self, source: Source, rows: Tensor, hints: Sequence[Hints] = ()) -> None:
        self.source, self.constants, self.hints, self.size = source, source.constants, hints, len(rows)
        shots = source.shots or Shots(rows[:0], source.counts[:0])
        self.rows, self.truth = torch.cat([rows, shots.rows]), F.one_hot(shots.labels, source.classes).to(rows)
        self.taught = torch.zeros(len(self.rows), source.classes).to(rows)
        self.says = [hint.weight * (1 - Block(source, rows).clustering if hint.fills_in else 1) for hint in hints]
        for hint, say in zip(hints, self.says, strict=True):
            trust = trust_in(hint.probabilities[self.size :], shots.labels)
            self.taught += trust * say * (hint.probabilities + 1e-4).log()

    def label(self, shares: Tensor | None = None) -> Labelling:
        """With `shares`, the classes keep to those. Otherwise theirs are estimated."""
        plain = self._clamped(self._prior(self.source.shift).softmax(1))
        distance, say = self._distance(plain), self.size / (self.size + self.constants.few_images)
        if shares is not None:
            found = self.solve(shares)
        elif distance < self.constants.least_distance:
            found = plain
        else:
            found = self._with_estimated_shares()
            taught = self._clamped(self._prior(self._shift(found)).softmax(1))
            found = torch.lerp(taught, found, say)
        return Labelling(found[: self.size], torch.lerp(self.source.shift, self._shift(found), say), distance)

    def _with_estimated_shares(self) -> Tensor:
        """Other shares and a shift can explain the same change of the mean, so the objective has several minima.

        The expected shares are a start that finds the shift. It stands if the shares stay when they are let go, the
        mean does not speak against them, and holding them cuts through no clusters. Otherwise they are free throughout,
        unless that cuts through clusters.
        """
        classes, constants, expected = self.source.classes, self.constants, self.source.expected_shares
        held, free = self.solve(expected), self._refined(self.solve(None))
        released = self._refined(held)
        estimates = torch.stack([self._shares(released), self._likely_shares(firmness=1)])
        divergence = float(torch.xlogy(estimates, estimates / expected).sum(1).max())
        drift = max(0, divergence - (classes - 1) / 2 / self.size) / math.log(classes)  # less what chance gives
        of_held, of_released, of_free = (self.graph.agreement(found.argmax(1)) for found in (held, released, free))
        if drift < constants.drift and of_free - of_held < constants.cut:
            return torch.lerp(released, held, (1 - drift / constants.drift) ** 2)
        found = free if of_released - of_free < constants.cut else released
        return self.solve(_shares(self.source.counts).to(found)) if self._is_overturned(found) else found

    def _is_overturned(self, found: Tensor) -> bool:
        """Of two classes, the source's clearly rarer one has become the commoner, under a shift beyond their spread.

        A new look that resembles one class gives just that, and there is no third class to tell it from new shares.
        """
        source = self.source
        if source.classes > 2 or _shares(source.counts)[self._shares(found).argmax()] > 0.4:
            return False
        return bool(self._change(_shares(source.counts).to(found))[2] > 1)

    def solve(self, shares: Tensor | None) -> Tensor:
        """From the answers at the shift that these shares imply, and keeping to them. None leaves them free."""
        source, likely = self.source, self._likely_shares(firmness=0.1) if shares is None else shares
        shift = source.shift if source.shots and shares is None else self.rows.mean(0) - likely @ source.means
        return self._refined(self._assigned(self._prior(shift), shares), shares)

    def _likely_shares(self, firmness: float) -> Tensor:
        """Those that explain the mean's change. The larger the shift that is certain, the less the change says."""
        means, change, across = self._change(expected := self.source.expected_shares)
        explained = _explained(means, change, firmness * across * len(means) ** 2)
        return _shares((expected + explained).clamp(min=0.02 / len(means)))

    def _change(self, expected: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The classes' means and the block's, about the source's at these shares, in units of the source's spread.

        Last comes the mean square of the change across the classes' means, which can only be shift.
        """
        source = self.source
        means = source.means - expected @ source.means
        total = (source.scatter + means.T @ (means * source.counts[:, None])) / source.counts.sum()
        turn = _sphering(total, self.constants.shrinkage) / (total.diagonal().mean() + 1e-12).sqrt()
        means, change = means @ turn, (self.rows.mean(0) - expected @ source.means) @ turn
        return means, change, (change - _explained(means, change, 0) @ means).square().mean()

    def _refined(self, found: Tensor, shares: Tensor | None = None) -> Tensor:
        """Updates the shift, the centres, the shares and the labels in turn."""
        mixture = _Mixture(self.rows, self.source, found.argmax(1))
        for _ in range(self.constants.rounds):
            members = F.normalize(found.square(), p=1, dim=1)
            shift = self._shift(members)
            logits = self._prior(shift) - self.constants.sharpness * mixture.distances(members, shift)
            if shares is None:  # rare classes fade, as far as there are clusters to tell that they are rare
                logits += self.clustering**2 * (members.mean(0) * self.source.classes + 0.1).log()
            found = self._assigned(logits, shares)
        return found

    def _prior(self, shift: Tensor) -> Tensor:
        return self.source.logits(self.rows - shift) + self.taught

    def _shift(self, members: Tensor) -> Tensor:
        """How far the rows lie from their classes' source means, whatever the classes' shares are."""
        return (self.rows.sum(0) - members.sum(0) @ self.source.means) / (len(members) + self.constants.anchor)

    def _assigned(self, logits: Tensor, shares: Tensor | None) -> Tensor:
        own = logits.softmax(1) if shares is None else with_shares(logits, shares)
        return self._clamped(self.graph.spread(self._clamped(own), max(0.1, (1 - self.clustering) ** 1.2)))

    def _clamped(self, probabilities: Tensor) -> Tensor:
        probabilities[self.size :] = self.truth
        return probabilities

    def _shares(self, probabilities: Tensor) -> Tensor:
        return _shares(probabilities[: self.size].argmax(1).bincount(minlength=self.source.classes))

    @functools.cached_property
    def graph(self) -> NeighbourGraph:
        classes_in_use = float(torch.special.entr(self._shares(self._prior(self.source.shift))).sum().exp())
        # A row should be able to find all its neighbours in its own class.
        count = int(max(1, min(self.constants.neighbours, len(self.rows) / classes_in_use / 2)))
        return NeighbourGraph(
            side_by_side([self.rows, *(hint.features for hint in self.hints)], [1, *self.says]), count
        )

    @functools.cached_property
    def clustering(self) -> float:
        """How often neighbours get one answer before any has heard of the others, beyond chance: the graph's say."""
        shifts = self.source.shift, self.rows.mean(0) - self.source.means.mean(0)
        return max(0.05, *(self.graph.agreement(self._prior(shift).argmax(1)) for shift in shifts))

    def _distance(self, probabilities: Tensor) -> float:
        """Less what sampling alone gives."""
        source, labels = self.source, probabilities.argmax(1)
        counts = labels.bincount(minlength=source.classes)
        variance = source.scatter.trace() / (source.counts - 1).clamp(min=0).sum().clamp(min=1)
        offsets = class_sums(self.rows - source.means[labels], labels, len(counts))
        moved = offsets.square().sum(1) / counts.clamp(min=1) / variance.clamp(min=1e-12)
        return float((moved - (1 + counts / source.counts.clamp(min=1)))[counts > 0].sum() / len(labels))


class _Mixture:
    """A Gaussian for each class, with one covariance: that within the source's classes and these first ones."""

    def __init__(self, rows: Tensor, source: Source, labels: Tensor) -> None:
        residuals, self.anchor = rows - class_means(rows, labels, source.classes)[labels], source.constants.anchor
        self.turn = _sphering(source.scatter + residuals.T @ residuals, source.constants.shrinkage)
        self.rows, self.means = rows @ self.turn, source.means

    def distances(self, members: Tensor, shift: Tensor) -> Tensor:
        """[rows, classes], squared, in units of a row's typical one from its nearest centre."""
        weights = members.sum(0) + self.anchor
        centres = (members.T @ self.rows + self.anchor * (self.means + shift) @ self.turn) / weights[:, None]
        # The factor leaves a row out of its own class's centre, so that a mistake cannot confirm itself.
        distances = (torch.cdist(self.rows, centres) * weights / (weights - members)).square_()
        return distances / distances.amin(1).mean().clamp(min=1e-12)


def _explained(means: Tensor, change: Tensor, doubt: Tensor | float) -> Tensor:
    """How much more of each class would give this change, by ridge regression."""
    return torch.linalg.solve(means @ means.T + (doubt + 0.01) * torch.eye(len(means)).to(means), means @ change)


def _sphering(scatter: Tensor, shrinkage: float) -> Tensor:
    """As `whitener`, but not symmetric, which distances do not need, and many times as quick."""
    shrunk = (1 - shrinkage) * scatter / scatter.diagonal().mean().clamp(min=1e-12)
    return torch.linalg.cholesky(shrunk + shrinkage * torch.eye(len(shrunk)).to(scatter)).inverse().T


def side_by_side(features: Sequence[Tensor], says: Sequence[float] = ()) -> Tensor:
    """Rows in which each of these has a say in who is whose neighbour: 1, or less where that is given."""
    weighted = zip(features, says or [1] * len(features), strict=True)
    return torch.cat([F.normalize(part - part.mean(0), dim=1) * min(1, say) ** 0.5 for part, say in weighted], 1)


def with_shares(logits: Tensor, shares: Tensor, strength: float = 0.9) -> Tensor:
    """Probabilities whose class totals come near these shares: Sinkhorn's scaling, which `strength` 1 completes."""
    odds, factors = (logits - logits.amax(1, keepdim=True)).clamp_(min=-40).exp_(), torch.ones_like(logits[0])
    for _ in range(30):
        factors = (shares / (odds.T @ (odds @ factors).reciprocal())) ** strength
        factors /= factors.max()
    return F.normalize(odds * factors, p=1, dim=1, eps=1e-37)


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum()
