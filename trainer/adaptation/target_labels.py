"""From a run's images and their stored features to a label for every target image.

The target is cut into equal random blocks, which the ranks take in turn. Nothing passes between blocks, so time is
linear, memory is that of one block and twelve bytes an image, and any number of ranks gives the same labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from data_shards.progress import progress
from trainer.adaptation.kinds import blocks_of, look_up
from trainer.adaptation.labelled import Features, Labelled
from trainer.adaptation.labelling import Block, Constants, Hints, Shots, Source, Teacher
from trainer.adaptation.space import Space
from trainer.collectives import from_first_rank, rank, sum_over_ranks, world_size

SMALL_TARGET = 200
"""A smaller one counts for less, since a batch repeats its images and so their wrong labels."""


class TargetLabels(NamedTuple):
    """On the host."""

    kinds: Tensor
    """int64 [N]: each target image's kind."""
    weights: Tensor
    """[N]: how sure that is, from 0 to 1."""
    probe: tuple[Tensor, Tensor] | None
    """The weight [D, kinds] and bias of the labeller's probe, if it reads the target's stored features, of length 1."""
    distance: float
    """See `Labelling.distance`."""
    trust: float
    """In the source, from 0 to 1, by how it names the labelled target images."""


@torch.no_grad()
def label_target(
    labelled: Labelled,
    space: Space,
    target: ImageSet,
    features: Features,
    teachers: Sequence[Teacher] = (),
    shares: Tensor | None = None,
) -> TargetLabels:
    """All ranks call it, and get the same. `shares` are the classes' in the target, where the user knows them."""
    blocks, count, rows = blocks_of(target), len(labelled.kinds.classes), labelled.source
    labels = torch.cat(labelled.all_kinds)
    kinds, weights = (rows.new_zeros(len(target), dtype=dtype) for dtype in (torch.int64, torch.float32))

    def unit(block: np.ndarray) -> Tensor:
        return F.normalize(features(target.subset(block)), dim=1)

    space.meet(labelled.source, unit(blocks[0]))
    shots = Shots(space.of_target(labelled.shot_rows), labelled.shot_kinds) if labelled.shots else None
    source = Source(space.of_source(labelled.source), labelled.source_kinds, count, Constants(), shots)
    classes = torch.from_numpy(labelled.kinds.classes).to(labels)
    if shares is not None:  # a class's kinds divide its share as they do in the source
        sizes = labels.bincount(minlength=count).to(rows)
        shares = F.normalize(shares.to(rows)[classes] * sizes / classes.bincount(sizes)[classes], p=1, dim=0).to(rows)

    def hints_of(images: ImageSet) -> list[Hints]:
        """By kind, and with the shots last."""
        asked = ImageSet.joined([images, labelled.shots.without_labels()]) if labelled.shots else images
        answers = (teacher(asked) for teacher in teachers)
        return [Hints(own.probabilities.to(rows)[:, classes], own.features.to(rows), *own[2:]) for own in answers]

    first = None
    with progress("labelling the target", len(target), shown=rank() == 0) as advance:
        for start in range(0, len(blocks), world_size()):
            mine = None
            for place, block in enumerate(blocks[start : start + world_size()]):
                hints = hints_of(target.subset(block))  # all ranks ask, and one keeps the answer
                mine = (block, hints) if place == rank() else mine
                advance(len(block))
            if mine:
                found = Block(source, space.of_target(unit(mine[0])), mine[1]).label(shares)
                weights[mine[0]], kinds[mine[0]] = found.probabilities.max(1)
                first = first or found._replace(probabilities=found.probabilities[:0])
    kinds, weights = sum_over_ranks(kinds), sum_over_ranks(weights)
    # A target image that is also a labelled one needs no guess.
    known = torch.from_numpy(look_up(target.content_ids, labelled.ids, labelled.kinds.of_images)).to(kinds)
    kinds, weights = torch.where(known >= 0, known, kinds), torch.where(known >= 0, 1, weights)
    weights = (weights / weights.median()).clamp_(max=1) * float(np.clip(len(target) / SMALL_TARGET, 0.25, 1))

    described = None
    if rank() == 0:
        assert first is not None
        weight = space.stretch[:, None] * space.axes @ source.weight
        bias = source.logits(space.of_target(torch.zeros_like(rows[:1])) - first.shift)[0]
        described = (weight.cpu(), bias.cpu()), first.distance, source.trust
    return TargetLabels(kinds.cpu(), weights.cpu(), *from_first_rank(described))  # type: ignore[misc]
