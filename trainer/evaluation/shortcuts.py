"""Points out a finished model's likely shortcuts: concepts whose tie to a class the target does not share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.adaptation.shortcuts import lie_outside, lost_ties, misleading_directions, ranks, subject_classes
from trainer.models.classifier import Classifier
from trainer.models.parts import PartModel


@torch.no_grad()
def find_shortcuts(model: Classifier, stored: Tensor, labels: Tensor, class_names: Sequence[str]) -> dict[str, Any]:
    """`stored` holds the features of the source's images, whose `labels` these are, and then of the target's."""
    outputs = [model(rows) for rows in stored.split(512)]
    source, target = torch.cat([own.concepts for own in outputs]).tensor_split([len(labels)])
    answers, classes = torch.cat([own.logits.argmax(1) for own in outputs])[len(labels) :], len(class_names)
    lost = lost_ties(source, labels, target, answers, classes)
    by_rank = lost_ties(ranks(source), labels, ranks(target), answers, classes)
    ties = [tie if other else None for tie, other in zip(lost, by_rank, strict=True)]
    if isinstance(model, PartModel):
        backbone, regions = model.backbone, model.backbone.regions(stored)
        whitened = model.detectors.whitened(regions.features)
        # Away from the middle, a concept is suspect even if it has only faded, or if the answers follow it.
        is_outside = lie_outside(whitened, regions.outwards, model.detectors.directions).tolist()
        if (subject := subject_classes(whitened, regions.outwards, labels, classes)) is not None:
            by_subject = lost_ties(source, labels, target, subject, classes)
            followed = [k for k, outside in enumerate(is_outside) if outside and by_subject[k] and not lost[k]]
            pooled, values = model.erasure(stored[:, : backbone.width]), torch.cat([source, target])[:, followed]
            if followed and len(misleading_directions(pooled, backbone.part_widths, values, labels, answers, subject)):
                lost = [own or other for own, other in zip(lost, by_subject, strict=True)]
        ties = [other if outside else own for other, outside, own in zip(lost, is_outside, ties, strict=True)]
        ties = [tie if is_read else None for tie, is_read in zip(ties, model.head.wiring.any(0), strict=True)]
    return {
        name: {"class": class_names[tie.label], "source": tie.source, "target": tie.target}
        for name, tie in zip(model.concept_names, ties, strict=True)
        if tie
    }
