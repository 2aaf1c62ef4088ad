"""A dictionary of the parts that two domains' regions show, and each class's choice from it."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.statistics import balancing, class_sums, whitener

PER_CLASS = 5
_SHRINKAGE = 0.2
_ATOMS_A_CLASS, _FEWEST_ATOMS, _MOST_ATOMS = 16, 128, 1024
_CLUSTERED_REGIONS, _ROUNDS = 16384, 8
_STEPS, _BATCH = 150, 256
_RIDGE = 0.01


def region_space(source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """A centre and a whitener for regions [N, R, D]. It drops the direction from one domain to the other."""
    means = [own.mean((0, 1)) for own in (source, target) if len(own)]
    centre, across = torch.stack(means).mean(0), F.normalize(means[0] - means[-1], dim=0)
    without = torch.eye(len(centre)).to(centre) - across[:, None] * across
    scatter = sum((rows := own.flatten(0, 1) - centre).T @ rows for own in (source, target))
    return centre, without @ whitener(without @ scatter @ without, _SHRINKAGE)


def find_atoms(regions: Tensor, classes: int, random: torch.Generator) -> Tensor:
    """[M, D] of length 1, by spherical k-means on whitened regions."""
    rows = regions.flatten(0, 1)
    rows = rows[torch.randperm(len(rows), generator=random)[:_CLUSTERED_REGIONS]]
    atoms = rows[: min(max(_FEWEST_ATOMS, _ATOMS_A_CLASS * classes), _MOST_ATOMS, len(rows) // 8 + 1)]
    for _ in range(_ROUNDS):
        sums = class_sums(rows, (rows @ atoms.T).argmax(1), len(atoms))
        atoms = F.normalize(sums + 1e-3 * atoms, dim=1)  # an empty one stays where it is
    return atoms


def strengths(regions: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """[N, M] each: every direction's highest cosine with a region of each image, and that region."""
    values, places = zip(*((some @ directions.T).max(1) for some in regions.split(512)), strict=True)
    return torch.cat(values), torch.cat(places)


def standardised(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / values.std(0, correction=0).clamp(min=1e-6)


def pool_size(classes: int) -> int:
    """Far fewer parts than the classes would take if each had its own, so that they must share."""
    return max(PER_CLASS + 3, min(2 * classes, round(12 * math.sqrt(classes))))


def choose_parts(values: Tensor, labels: Tensor, classes: int, pool: int, random: torch.Generator) -> Tensor:
    """Weights [classes, M] on these standardised values: at most `PER_CLASS` positive ones a class, from one `pool`.

    Logistic regression is pruned as it is fitted: first to the pool, and then to each class's choice.
    """
    weight, bias = values.new_zeros(classes, values.shape[1]), values.new_zeros(classes)
    balance, count, wiring = balancing(labels), values.shape[1], torch.ones_like(weight)
    pool, each = min(pool, count), min(PER_CLASS, pool, count)

    def loss(rows: Tensor) -> Tensor:
        fit = F.cross_entropy(F.linear(values[rows], weight, bias), labels[rows], reduction="none") * balance[rows]
        return fit.mean() + _RIDGE * weight.square().sum() / classes

    def prune(progress: float) -> None:
        weight.clamp_(min=0).mul_(wiring)
        first, second = (min(1, max(0, 3 * progress - start)) for start in (0.3, 1.3))
        kept = weight.sum(0).topk(round(count * (pool / count) ** first)).indices
        own = weight[:, kept].topk(round(len(kept) * (each / len(kept)) ** second), dim=1).indices
        weight.mul_(wiring.zero_().scatter_(1, kept[own], 1.0))

    descend([weight, bias], loss, len(values), 0.05, random, prune)
    return weight.detach()


def descend(
    parameters: list[Tensor],
    loss: Callable[[Tensor], Tensor],
    count: int,
    rate: float,
    random: torch.Generator,
    after: Callable[[float], None] = lambda _: None,
) -> None:
    """Adam on random batches of `count` rows. `after` gets each step's progress, from 0 to 1."""
    optimizer = torch.optim.Adam([own.requires_grad_() for own in parameters], rate)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 - 2 * step / _STEPS)
        with torch.enable_grad():
            loss(torch.randint(count, (min(count, _BATCH),), generator=random)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            after((step + 1) / _STEPS)
