"""Discovers concepts as what groups of similar classes share: as few as tell apart what the labelled ones do not."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_CLASSES = 40
"""Groups part more classes so narrowly that accuracy on new images falls: by 5 points for 100 species."""
_MOST_CORRELATION = 0.75
_TIGHTNESS_POWER = 1.9
"""With 2, a group of unrelated classes is worth no more than one class; with less, groups grow and lose their sense."""


def find_groups(means: Tensor, concepts: Tensor, classes: Tensor, most: int, fill: bool = False) -> Tensor:
    """[classes, up to `most`]: 1 for a group's members and 0 for the others, or -1 in a column left to training.

    `means` are the classes' features. `concepts` are the labelled ones of each kind, and `classes` the kinds' classes.
    Each group in turn is the class with its nearest ones that parts most pairs, for how tight it is.
    With `fill`, there are `most` even if fewer would do.
    """
    if len(means) > _MOST_CLASSES:
        return free_concepts(len(means), concepts.shape[1], most, fill)
    unit = F.normalize(means - means.mean(0), dim=1)
    candidates = _candidates(unit)
    worth = ((candidates @ unit).norm(dim=1) / candidates.sum(1)).pow(_TIGHTNESS_POWER).clamp(min=1e-6)
    standard = F.normalize(candidates - candidates.mean(1, keepdim=True), dim=1)
    # A last class that is in no group makes every real one show some concept.
    members, wanted = F.pad(candidates, (0, 1)), _confused(concepts, classes, len(means))
    chosen: list[int] = []
    while len(chosen) < most and worth.any():
        gains = ((members @ wanted) * (1 - members)).sum(1) * worth
        if not gains.any():
            break
        chosen.append(best := int(gains.argmax()))
        wanted = wanted * (members[best][:, None] == members[best])
        worth[standard @ standard[best] > _MOST_CORRELATION] = 0
    if wanted[:-1, :-1].any():
        return free_concepts(len(means), concepts.shape[1], most, fill)
    return F.pad(candidates[chosen].T, (0, (most - len(chosen)) * fill), value=-1)


def free_concepts(classes: int, labelled: int, most: int, fill: bool = False) -> Tensor:
    """In place of groups: concepts that training alone shapes. Many would make the head deaf to the labelled ones."""
    bits = math.ceil(math.log2(classes))
    enough = bits + 2 if labelled >= 2 * bits else max(16, 6 * bits)
    return torch.full((classes, most if fill else min(most, enough)), -1.0)


def _confused(concepts: Tensor, classes: Tensor, count: int) -> Tensor:
    """[count + 1, count + 1]: 1 for two classes with kinds that no labelled concept clearly tells apart."""
    concepts, classes = F.pad(concepts, (0, 0, 0, 1)), F.pad(classes, (0, 1), value=count)
    present, absent = (concepts >= 0.75).float(), ((concepts >= 0) & (concepts <= 0.25)).float()
    alike = (present @ absent.T + absent @ present.T == 0).float()
    membership = F.one_hot(classes).float()
    return (membership.T @ alike @ membership).clamp(max=1).fill_diagonal_(0)


def _candidates(unit: Tensor) -> Tensor:
    count = len(unit)
    sizes = torch.logspace(0, 1, 12, base=max(1, int(count * 0.6))).round().unique()
    places = (unit @ unit.T).argsort(dim=1, descending=True, stable=True).argsort(1)
    return (places < sizes[:, None, None]).flatten(0, 1).unique(dim=0).float()
