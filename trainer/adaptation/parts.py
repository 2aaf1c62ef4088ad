"""Builds a part model's detectors and head from stored regions, and says what training should minimise."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.adaptation.dictionary import choose_parts, descend, standardised, strengths
from trainer.adaptation.statistics import balancing
from trainer.models.parts import HEAD_GAIN, Detectors, SparseHead

_SLOPE = 2.0
"""Logits for one standard deviation of a concept's strength over the images."""
_ANCHOR = 0.2
"""Weight of the squared distance from where a direction began. It keeps a part the thing that it was."""
_ALIGNMENT = 0.3
"""Weight of the squared gap between a part's logits in the two domains, at the same classes."""
_USUAL = 0.25
"""About how often a part is present."""
_ATOMS_A_CONCEPT = 2
_RATE, _NOISE = 3e-3, 0.5


class Lesson(NamedTuple):
    """Images of both domains."""

    regions: Tensor
    """[N, R, D], whitened."""
    labels: Tensor
    """Classes; the target's are pseudo-labels."""
    concepts: Tensor
    """[N, labelled], from 0 to 1, and -1 where unknown."""
    weights: Tensor
    is_target: Tensor

    def part(self, rows: Tensor) -> "Lesson":
        return Lesson(*(own[rows] for own in self))


class Parts(NamedTuple):
    detectors: Detectors
    head: SparseHead
    anchors: Tensor
    """[K, D]: where each direction began."""

    @torch.no_grad()
    def answers(self, regions: Tensor) -> tuple[Tensor, Tensor]:
        """The concepts [N, K], and the classes."""
        concepts = torch.cat([self.detectors(some)[0].amax(1) for some in regions.split(512)]).sigmoid()
        return concepts, self.head(concepts).argmax(1)

    def losses(
        self, lesson: Lesson, noise: Tensor, smoothing: float, summed: Callable[[Tensor], Tensor] = lambda own: own
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Also the classes' logits. `noise` [N, K] joins the concepts' logits, so that only a clear concept counts.

        `summed` adds a tensor up over the ranks that share the batch.
        """
        in_regions, directions = self.detectors(lesson.regions)
        labelled, parts = in_regions.amax(1).float().tensor_split([self.head.labelled], 1)

        def class_loss(concepts: Tensor) -> tuple[Tensor, Tensor]:
            logits = self.head(concepts).float()
            each = F.cross_entropy(logits, lesson.labels, reduction="none", label_smoothing=smoothing)
            return (each * lesson.weights).mean(), logits

        # The class sends no gradient to a labelled concept, which therefore reports the image alone.
        loss, logits = class_loss((torch.cat([labelled.detach(), parts], 1) + _NOISE * noise).sigmoid())
        terms = {"class": loss, "anchor": _ANCHOR * (directions - self.anchors).square().sum(1).mean()}
        if parts.shape[1]:
            terms["alignment"] = _ALIGNMENT * _domain_gaps(parts, lesson, logits.shape[1], summed).square().mean()
        if self.head.labelled:
            truth, is_known = lesson.concepts.clamp(min=0).float(), lesson.concepts >= 0
            terms["concept"] = (F.binary_cross_entropy_with_logits(labelled, truth, reduction="none") * is_known).mean()
            # The true concepts must bring the class by themselves, or correcting one would change nothing.
            given = torch.where(is_known, truth, labelled.detach().sigmoid())
            terms["swap"] = class_loss(torch.cat([given, torch.full_like(parts, _USUAL)], 1))[0]
        return terms, logits


def _domain_gaps(values: Tensor, lesson: Lesson, classes: int, summed: Callable[[Tensor], Tensor]) -> Tensor:
    """[K]: the target's mean less the source's, class by class, and then over the classes that both have."""
    cells = lesson.labels + classes * lesson.is_target
    members = (cells == torch.arange(2 * classes, device=cells.device)[:, None]).float()
    with torch.autocast(values.device.type, enabled=False):
        sums = summed(members @ F.pad(values, (0, 1), value=1)).unflatten(0, (2, classes))
        counts = sums[..., -1].detach()
        means, shared = sums[..., :-1] / counts.clamp(min=1)[..., None], counts.amin(0)
        return shared @ (means[1] - means[0]) / shared.sum().clamp(min=1)


@torch.no_grad()
def first_parts(
    lesson: Lesson, atoms: Tensor, is_free: Tensor, classes: int, pool: int, random: torch.Generator
) -> tuple[Parts, Tensor]:
    """Detectors for the labelled concepts, and for up to `pool` free `atoms`, whose rows it also returns."""
    labelled, weight = lesson.concepts.shape[1], atoms.new_zeros(classes, 0)
    found = standardised(strengths(lesson.regions, atoms)[0])
    if pool and is_free.any():
        weight = choose_parts(found[:, is_free], lesson.labels, classes, pool, random)
    weight, chosen = weight[:, weight.any(0)], is_free.nonzero()[:, 0][weight.any(0).nonzero()[:, 0]]
    truth, is_known = lesson.concepts.clamp(min=0), (lesson.concepts >= 0).float()
    shares = truth.sum(0) / is_known.sum(0).clamp(min=1)
    # The mean of all regions would point at the background, whose patches also know what the image shows.
    likeliest = (((truth - shares) * is_known).T @ found).topk(min(_ATOMS_A_CONCEPT, len(atoms)), dim=1).indices
    directions = torch.cat([F.normalize(atoms[likeliest].sum(1), dim=1), atoms[chosen]])

    values = strengths(lesson.regions, directions)[0]
    spreads = values.std(0, correction=0).clamp(min=1e-3)
    usual = torch.cat([shares, torch.full_like(chosen, _USUAL, dtype=shares.dtype)]).clamp(0.01, 0.99)
    detectors, head = Detectors(*directions.shape[::-1]).to(atoms), SparseHead(labelled, len(chosen), classes).to(atoms)
    detectors.directions.copy_(directions)
    detectors.slopes.copy_(_SLOPE / spreads)
    detectors.thresholds.copy_(values.mean(0) - spreads * torch.special.ndtri(usual))
    head.weight.copy_(F.pad(weight, (labelled, 0)) * 2 * _SLOPE / HEAD_GAIN)
    head.wiring[:, labelled:] = weight > 0
    head.bias.copy_(head.weight @ (0.5 - usual))
    return Parts(detectors, head, directions), chosen


def tune(parts: Parts, lesson: Lesson, smoothing: float, random: torch.Generator) -> None:
    lesson = lesson._replace(weights=lesson.weights * balancing(lesson.labels))

    def loss(rows: Tensor) -> Tensor:
        noise = torch.randn(len(rows), len(parts.anchors), generator=random).to(parts.anchors)
        return torch.stack([*parts.losses(lesson.part(rows), noise, smoothing)[0].values()]).sum()

    descend([*parts.detectors.parameters(), *parts.head.parameters()], loss, len(lesson.labels), _RATE, random)
