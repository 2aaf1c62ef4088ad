"""Labels a target from frozen features, going only as far from a linear probe as its neighbour graph supports."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.neighbours import NeighbourGraph

_ON_THE_GRAPH = ("neighbours", "clusters", "all_classes")
STRATEGIES = ("probe", "centres", "even_centres", *_ON_THE_GRAPH)
"""From the most cautious to the boldest."""


@dataclass(frozen=True)
class Tuning:
    """Chosen on the development tasks that docs/results.md lists."""

    probe_c: float = 10.0
    balanced: bool = False
    """Every class counts alike in the probe, however few its images."""
    neighbours: int = 10
    own_share: float = 0.2
    """Of an image's own probabilities, when they are mixed with its neighbours'."""
    rounds: int = 5
    shrinkage: float = 0.7
    """Of the covariance within classes, towards a sphere."""
    source_prior: float = 5.0
    """How many target images a class's source mean is worth."""
    sharpness: float = 30.0
    """Logits for a typical squared distance from a class's centre."""
    crowding: float = 0.5
    evenness: float = 0.9
    least_distance: float = 0.05
    """Under this the target is the source's own domain, and its labelled images know best."""
    fewest_per_class: float = 4
    """With fewer, most of an image's neighbours are of other classes."""
    fewest_classes: int = 10
    """With fewer, the domains' common shift cannot be told from each class's own."""
    fewest_images: int = 150
    agreement_tolerance: float = 0.025
    share_tolerance: float = 0.14
    least_source_agreement: float = 0.75
    """Under this even the source's neighbours are often of other classes, as among species, and the graph misleads."""
    fine_prior: float = 20.0
    fine_shrinkage: float = 0.4
    fine_share_tolerance: float = 0.2
    """These three are for such fine classes."""
    unknown_share: float = 0.2
    """Of the target, that may be of no class without pushing others out of theirs."""
    hint_weight: float = 2.5
    least_hint: float = 1e-4


class Source:
    """What labelling needs of the labelled rows, whose features are centred and have a total variance near 1."""

    origin: Tensor | float = 0.0
    """Where the features' zero lay before they were centred."""

    def __init__(
        self, features: Tensor, labels: Tensor, classes: int, tuning: Tuning, agreement: float | None = None
    ) -> None:
        self.classes, self.counts = classes, labels.bincount(minlength=classes)
        self.means = class_sums(features, labels, classes) / self.counts[:, None]
        residuals = features - self.means[labels]
        self.scatter = residuals.T @ residuals
        self.weight, self.bias = fit_probe(features, labels, classes, tuning.probe_c, tuning.balanced)
        count = int(max(1, min(tuning.neighbours, len(features) / classes / 2)))
        self.agreement = NeighbourGraph(features, count).agreement(labels) if agreement is None else agreement

    def logits(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight)


def class_sums(rows: Tensor, labels: Tensor, classes: int) -> Tensor:
    # A product, since index_add_ sums in a different order each time on a GPU.
    return F.one_hot(labels, classes).to(rows.dtype).T @ rows


def fit_probe(
    features: Tensor, labels: Tensor, classes: int, c: float, balanced: bool = False
) -> tuple[Tensor, Tensor]:
    """Logistic regression with scikit-learn's C, on the features' device. Returns the weight [D, classes] and bias."""
    weight, bias = features.new_zeros(features.shape[1], classes), features.new_zeros(classes)
    optimizer = torch.optim.LBFGS(
        [weight.requires_grad_(), bias.requires_grad_()], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )
    # The bias is a weight on a constant of the features' own size, which keeps the problem well conditioned.
    constant = features.shape[1] ** -0.5 * 4

    shares = len(labels) / classes / labels.bincount(minlength=classes).clamp(min=1).to(features) if balanced else None

    def loss() -> Tensor:
        optimizer.zero_grad()
        fit = F.cross_entropy(torch.addmm(bias * constant, features, weight), labels, shares, reduction="sum")
        total = fit + weight.square().sum() / (2 * c)
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    return weight.detach(), bias.detach() * constant


def whitener(scatter: Tensor, shrinkage: float) -> Tensor:
    """The symmetric matrix that turns this scatter, once shrunk, into a sphere of about the same size."""
    variances, axes = torch.linalg.eigh(scatter.double())
    shrunk = (1 - shrinkage) * variances / variances.mean().clamp(min=1e-12) + shrinkage
    return ((axes * shrunk.rsqrt()) @ axes.T).to(scatter.dtype)


def evened(logits: Tensor, strength: float, familiar: Tensor | None = None) -> Tensor:
    """Probabilities with more even class totals: Sinkhorn's scaling, which `strength` 1 completes.

    Rows where `familiar` is 0 may be of no class, so they can fill a class up, but never make it too full.
    """
    odds, factors = (logits - logits.amax(1, keepdim=True)).clamp_(min=-40).exp_(), torch.ones_like(logits[0])
    for _ in range(30):
        per_row = (odds @ factors).reciprocal()
        if familiar is None:
            factors = (odds.T @ per_row) ** -strength
            factors /= factors.max()
        else:
            even = familiar.sum() / len(factors)
            least, most = ((even / (odds.T @ rows + 1e-30)) ** strength for rows in (per_row, per_row * familiar))
            factors = torch.ones_like(factors).clamp(least, most)
    return F.normalize(odds * factors, p=1, dim=1, eps=1e-37)


class Hints(NamedTuple):
    """A second teacher's view of the target."""

    probabilities: Tensor
    """They multiply the probe's."""
    features: Tensor

    def beside(self, rows: Tensor) -> Tensor:
        """Features in which both teachers have an equal say in who is whose neighbour."""
        return torch.cat([F.normalize(part - part.mean(0), dim=1) for part in (rows, self.features)], 1)


class Labelling(NamedTuple):
    probabilities: Tensor
    strategy: str
    evidence: dict[str, Any]
    """What the choice rests on."""


class Labeller:
    """Labels one block of target rows. Where `known` is not -1, it is the row's label."""

    def __init__(
        self, source: Source, features: Tensor, known: Tensor, tuning: Tuning, hints: Hints | None = None
    ) -> None:
        self.source, self.features, self.tuning = source, features, tuning
        self.hints = hints
        self.hinted = (hints.probabilities + tuning.least_hint).log() * tuning.hint_weight if hints else 0
        self.fixed = torch.nonzero(known >= 0)[:, 0]
        self.truth = F.one_hot(known[self.fixed], source.classes).to(features.dtype)
        self.classes_in_use = float(torch.special.entr(_shares(self._probe())).sum().exp())
        self.per_class = len(features) / self.classes_in_use

    @functools.cached_property
    def graph(self) -> NeighbourGraph:
        rows = self.hints.beside(self.features) if self.hints else self.features
        # A row should be able to find all its neighbours in its own class.
        return NeighbourGraph(rows, int(max(1, min(self.tuning.neighbours, self.per_class / 2))))

    def label(self, strategy: str = "auto") -> Labelling:
        ways: dict[str, Callable[[], Tensor]] = {name: getattr(self, f"_{name}") for name in STRATEGIES}
        if strategy != "auto":
            return Labelling(ways[strategy](), strategy, {})
        tuning, evidence = self.tuning, {"distance": self.distance(), "images_per_class": self.per_class}
        evidence["source_agreement"] = self.source.agreement
        if evidence["distance"] < tuning.least_distance:
            return Labelling(self._probe(), "probe", evidence)
        is_sparse = self.per_class < tuning.fewest_per_class
        if is_sparse or self.source.agreement < tuning.least_source_agreement:
            evidence["share_gap"] = _share_gap(self._probe())
            chosen = "centres" if self.classes_in_use >= tuning.fewest_classes else "probe"
            if not is_sparse and evidence["share_gap"] <= tuning.fine_share_tolerance:
                chosen = "even_centres"
            return Labelling(ways[chosen](), chosen, evidence)

        results = {name: ways[name]() for name in ("probe", *_ON_THE_GRAPH)}
        agreement = {name: self.graph.agreement(result.argmax(1)) for name, result in results.items()}
        share_gap = _share_gap(results["all_classes"])
        # Forcing a class on a target that lacks it cuts through that target's clusters, so neighbours agree less.
        enough = max(agreement.values()) - tuning.agreement_tolerance
        supported = [name for name in _ON_THE_GRAPH if agreement[name] >= enough]
        if share_gap > tuning.share_tolerance:  # the target resists even shares
            supported = [name for name in supported if name != "all_classes"] or ["clusters"]
        if len(self.features) < tuning.fewest_images:  # unchecked by shares, a few mistakes take over a class
            supported = [name for name in supported if name == "all_classes"]
        chosen = supported[-1] if supported else "probe"
        # With few classes and no second teacher, only strictly even shares undo the probe's confusions.
        if chosen == "all_classes" and (self.source.classes >= tuning.fewest_classes or self.hints):
            results[chosen] = self._all_classes(self._familiar())
        return Labelling(results[chosen], chosen, evidence | {"neighbour_agreement": agreement, "share_gap": share_gap})

    def _logits(self, features: Tensor) -> Tensor:
        return self.source.logits(features) + self.hinted

    def _clamped(self, probabilities: Tensor) -> Tensor:
        probabilities[self.fixed] = self.truth
        return probabilities

    def _spread(self, probabilities: Tensor) -> Tensor:
        return self._clamped(self.graph.spread(self._clamped(probabilities), self.tuning.own_share))

    def _probe(self) -> Tensor:
        return self._clamped(self._logits(self.features).softmax(1))

    def _centres(self) -> Tensor:
        return self._clamped(self._moved_logits(_sharpened(self._probe()), self.tuning).softmax(1))

    def _even_centres(self) -> Tensor:
        tuning = replace(self.tuning, source_prior=self.tuning.fine_prior, shrinkage=self.tuning.fine_shrinkage)
        return self._clamped(evened(self._moved_logits(_sharpened(self._probe()), tuning), tuning.evenness))

    def _neighbours(self) -> Tensor:
        return self._spread(self._probe())

    def _clusters(self) -> Tensor:
        """Moves each class's centre to the target, and lets rarely seen classes fade."""
        probabilities = self._neighbours()
        for _ in range(self.tuning.rounds):
            members = _sharpened(probabilities)
            crowd = (members.mean(0) * self.source.classes + 0.1).log() * self.tuning.crowding
            logits = self._logits(self.features) + self._closeness(members, self.tuning) + crowd
            probabilities = self._spread(logits.softmax(1))
        return probabilities

    def _familiar(self) -> Tensor:
        """0 for the rows that, with their neighbours, are least like any class of the source."""
        offset = self.source.origin
        cosines = F.normalize(self.features - offset, dim=1) @ F.normalize(self.source.means - offset, dim=1).T
        likeness = self.graph.spread(cosines, self.tuning.own_share).amax(1)
        return (likeness >= likeness.quantile(self.tuning.unknown_share)).to(likeness.dtype)

    def _all_classes(self, familiar: Tensor | None = None) -> Tensor:
        """Also takes the target to hold every class, in about even shares, and centres it accordingly."""
        source, evenness = self.source, self.tuning.evenness
        centred = self.features - self.features.mean(0) + source.means.mean(0)
        probabilities = self._spread(evened(2 * self._logits(centred), evenness, familiar))
        for _ in range(self.tuning.rounds):
            logits = self._moved_logits(_sharpened(probabilities), self.tuning)
            probabilities = self._spread(evened(logits, evenness, familiar))
        return probabilities

    def _moved_logits(self, members: Tensor, tuning: Tuning) -> Tensor:
        return self._logits(self.features - self._shift(members)) + self._closeness(members, tuning)

    def distance(self) -> float:
        """How far the classes have moved, squared, in units of their own spread, less what sampling alone gives."""
        source, labels = self.source, self._probe().argmax(1)
        counts = labels.bincount(minlength=source.classes)
        variance = source.scatter.trace() / (source.counts - 1).sum().clamp(min=1)
        offsets = class_sums(self.features - source.means[labels], labels, len(counts))
        moved = offsets.square().sum(1) / counts.clamp(min=1) / variance.clamp(min=1e-12)
        return float((moved - (1 + counts / source.counts))[counts > 0].sum() / len(labels))

    def _shift(self, members: Tensor) -> Tensor:
        """How far target rows lie from their classes' source means, whatever the class shares are."""
        return (self.features.sum(0) - members.sum(0) @ self.source.means) / (len(members) + 10)

    def _closeness(self, members: Tensor, tuning: Tuning) -> Tensor:
        """Logits from each row's Mahalanobis distance to each class's centre in the target."""
        source, features, prior = self.source, self.features, tuning.source_prior
        counts, sums = members.sum(0), members.T @ features
        centres = (sums + prior * (source.means + self._shift(members))) / (counts + prior)[:, None]
        across = sums.T @ centres
        scatter = features.T @ features - across - across.T + centres.T @ (centres * counts[:, None])
        turn = whitener(source.scatter + scatter, tuning.shrinkage)
        # The factor leaves a row out of its own class's centre, so that a mistake cannot confirm itself.
        without_itself = (counts + prior) / (counts + prior - members)
        distances = (torch.cdist(features @ turn, centres @ turn) * without_itself).square_()
        return distances * (-tuning.sharpness / distances.amin(1).mean().clamp(min=1e-12))


def _shares(probabilities: Tensor) -> Tensor:
    return probabilities.argmax(1).bincount(minlength=probabilities.shape[1]) / len(probabilities)


def _share_gap(probabilities: Tensor) -> float:
    """The share of the rows that would have to change class for all classes to be equally large."""
    return float((_shares(probabilities) - 1 / probabilities.shape[1]).abs().sum() / 2)


def _sharpened(probabilities: Tensor) -> Tensor:
    return F.normalize(probabilities.square(), p=1, dim=1)
