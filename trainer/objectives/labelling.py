"""Labels a target from frozen features, going only as far from a linear probe as its neighbour graph supports."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.objectives.neighbours import NeighbourGraph

STRATEGIES = ("probe", "neighbours", "clusters", "all_classes")
"""From the most cautious to the boldest."""


@dataclass(frozen=True)
class Tuning:
    probe_c: float = 10.0
    neighbours: int = 10
    own_share: float = 0.2
    rounds: int = 5
    shrinkage: float = 0.7
    source_prior: float = 5.0
    """How many target images a class's source mean is worth."""
    sharpness: float = 30.0
    evenness: float = 0.9
    crowding: float = 0.5
    tolerance: float = 0.025
    """How much of the neighbours' agreement a bolder strategy may lose."""
    fewest_per_class: float = 1.5


class Source:
    """What labelling needs of the labelled rows, whose features are centred and have a total variance near 1."""

    def __init__(self, features: Tensor, labels: Tensor, shares: Tensor, tuning: Tuning) -> None:
        self.shares, self.count = shares, len(features)
        self.means = class_sums(features, labels, len(shares)) / labels.bincount(minlength=len(shares))[:, None]
        residuals = features - self.means[labels]
        self.scatter = residuals.T @ residuals
        self.weight, self.bias = fit_probe(features, labels, len(shares), tuning.probe_c)

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight)


def class_sums(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    # A product, since index_add_ sums in a different order each time on a GPU.
    return F.one_hot(labels, classes).to(rows.dtype).T @ rows


def fit_probe(features: Tensor, labels: Tensor, classes: int, c: float) -> tuple[Tensor, Tensor]:
    """Logistic regression with scikit-learn's C, on the features' device. Returns the weight [D, classes] and bias."""
    weight, bias = features.new_zeros(features.shape[1], classes), features.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )
    # The bias is a weight on a constant of the features' own size, which keeps the problem well conditioned.
    constant = features.shape[1] ** -0.5 * 4

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(torch.addmm(bias * constant, features, weight), labels, reduction="sum")
        total = fit + weight.square().sum() / (2 * c)
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return weight.detach(), bias.detach() * constant


def whitener(scatter: Tensor, shrinkage: float) -> Tensor:
    """The symmetric matrix that makes this scatter, shrunk towards a sphere, a sphere of the same volume's order."""
    variances, axes = torch.linalg.eigh(scatter.double())
    shrunk = (1 - shrinkage) * variances / variances.mean().clamp(min=1e-12) + shrinkage
    return ((axes * shrunk.rsqrt()) @ axes.T).to(scatter.dtype)


def evened(logits: Tensor, shares: Tensor, strength: float) -> Tensor:
    """Probabilities whose class totals are drawn towards `shares`: Sinkhorn's scaling, which `strength` 1 completes."""
    odds, factors = (logits - logits.amax(1, keepdim=True)).clamp_(min=-40).exp_(), torch.ones_like(shares)
    for _ in range(30):
        factors = (shares / (odds.T @ (odds @ factors).reciprocal())) ** strength
        factors /= factors.max()
    return F.normalize(odds * factors, p=1, dim=1, eps=1e-37)


class Labelling(NamedTuple):
    probabilities: Tensor
    strategy: str
    agreement: dict[str, float]
    """Of each strategy that was tried."""


class Labeller:
    """Labels one block of target rows. Where `known` is not -1, it is the row's label."""

    def __init__(self, source: Source, features: Tensor, known: Tensor, tuning: Tuning) -> None:
        self.source, self.features, self.tuning = source, features, tuning
        self.fixed = torch.nonzero(known >= 0)[:, 0]
        self.truth = F.one_hot(known[self.fixed], len(source.shares)).to(features.dtype)
        self.per_class = len(features) / len(source.shares)
        # A row should be able to find all its neighbours in its own class.
        self.graph = NeighbourGraph(features, int(max(1, min(tuning.neighbours, self.per_class / 2))))

    def label(self, strategy: str = "auto") -> Labelling:
        """`auto` takes the boldest strategy on whose labels neighbours agree about as well as on any other's.

        Forcing a class on a target that lacks it cuts through that target's clusters, and the agreement falls.
        """
        if strategy == "auto" and self.per_class < self.tuning.fewest_per_class:
            strategy = "probe"
        ways: dict[str, Callable[[], Tensor]] = {name: getattr(self, f"_{name}") for name in STRATEGIES}
        results = {name: way() for name, way in ways.items() if strategy in ("auto", name)}
        agreement = {name: self.graph.agreement(result.argmax(1)) for name, result in results.items()}
        enough = max(agreement.values()) - self.tuning.tolerance
        chosen = next(name for name in reversed(results) if agreement[name] >= enough)
        return Labelling(results[chosen], chosen, agreement)

    def _clamped(self, probabilities: Tensor) -> Tensor:
        probabilities[self.fixed] = self.truth
        return probabilities

    def _spread(self, probabilities: Tensor) -> Tensor:
        return self._clamped(self.graph.spread(self._clamped(probabilities), self.tuning.own_share))

    def _probe(self) -> Tensor:
        return self._clamped(self.source.logits(self.features).softmax(1))

    def _neighbours(self) -> Tensor:
        return self._spread(self._probe())

    def _clusters(self) -> Tensor:
        """Moves each class's centre to the target, and lets rarely seen classes fade."""
        probabilities = self._neighbours()
        for _ in range(self.tuning.rounds):
            members = _sharpened(probabilities)
            crowd = (members.mean(0) / self.source.shares + 0.1).log() * self.tuning.crowding
            logits = self.source.logits(self.features) + self._closeness(members) + crowd
            probabilities = self._spread(logits.softmax(1))
        return probabilities

    def _all_classes(self) -> Tensor:
        """Also takes the target to hold every class, in about the source's shares, and centres it accordingly."""
        source, evenness = self.source, self.tuning.evenness
        centred = self.features - self.features.mean(0) + source.shares @ source.means
        probabilities = self._spread(evened(2 * source.logits(centred), source.shares, evenness))
        for _ in range(self.tuning.rounds):
            members = _sharpened(probabilities)
            logits = source.logits(self.features - self._shift(members)) + self._closeness(members)
            probabilities = self._spread(evened(logits, source.shares, evenness))
        return probabilities

    def _shift(self, members: Tensor) -> Tensor:
        """How far target rows lie from their classes' source means, whatever the class shares are."""
        return (self.features.sum(0) - members.sum(0) @ self.source.means) / (len(members) + 10)

    def _closeness(self, members: Tensor) -> Tensor:
        """Logits from each row's Mahalanobis distance to each class's centre in the target."""
        source, features, prior = self.source, self.features, self.tuning.source_prior
        counts, sums = members.sum(0), members.T @ features
        centres = (sums + prior * (source.means + self._shift(members))) / (counts + prior)[:, None]
        across = sums.T @ centres
        scatter = features.T @ features - across - across.T + centres.T @ (centres * counts[:, None])
        turn = whitener(source.scatter + scatter, self.tuning.shrinkage)
        # The factor leaves a row out of its own class's centre, so that a mistake cannot confirm itself.
        without_itself = (counts + prior) / (counts + prior - members)
        distances = (torch.cdist(features @ turn, centres @ turn) * without_itself).square_()
        return distances * (-self.tuning.sharpness / distances.amin(1).mean().clamp(min=1e-12))


def _sharpened(probabilities: Tensor) -> Tensor:
    return F.normalize(probabilities.square(), p=1, dim=1)
