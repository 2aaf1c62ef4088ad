"""`adapt.without`: notes the concepts that must go, and takes them out of the labelling where they misled it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.concept_probe import fit_concept_probe
from trainer.adaptation.shortcuts import lie_outside, misleading_directions
from trainer.collectives import from_first_rank, rank
from trainer.errors import InputError, nearest
from trainer.methods._sample import Sample
from trainer.models.backbone import Backbone
from trainer.models.classifier import Classifier
from trainer.models.erasure import Erasure
from trainer.models.parts import PartModel


def check_removal(
    names: Sequence[str], model: Classifier | None, images: Mapping[str, ImageSet], backbone: Backbone, parts: str
) -> None:
    if model is None or "source" not in images:
        raise InputError("adapt.without needs the source, and as init an adapt run on it. Use `conceptshift edit`.")
    for name in sorted(set(names) - set(model.concept_names)):
        raise InputError(f"adapt.without: the model has no concept {name[:100]!r}.{nearest(name, model.concept_names)}")
    if backbone.finder is None or parts == "never":
        raise InputError("adapt.without makes a model of parts, which takes a backbone whose patches can be found.")


def remove(names: Sequence[str], model: Classifier, sample: Sample, erasure: Erasure) -> None:
    """Adds these concepts of the earlier `model` to `erasure`. All ranks call it."""
    columns = [model.concept_names.index(name) for name in names]
    erasure.add(
        *from_first_rank([own.cpu() for own in _traces(columns, model, sample, erasure)] if rank() == 0 else [])
    )


@torch.no_grad()
def _traces(columns: list[int], model: Classifier, sample: Sample, erasure: Erasure) -> tuple[Tensor, Tensor, Tensor]:
    stored = sample.stored if model.first_backbone().finder else sample.pooled
    found = [model(rows) for rows in stored.split(512)]
    removed = torch.cat([own.concepts[:, columns] for own in found])
    answers = torch.cat([own.logits.argmax(1) for own in found])[sample.is_target]
    suspects, space, directions = removed, None, sample.pooled[:0]
    if isinstance(model, PartModel):  # a part of the subject is no shortcut, and stays in the labelling
        space, regions = model.detectors, sample.regions
        suspects = removed[
            :, lie_outside(space.whitened(regions.features), regions.outwards, space.directions[columns])
        ]
    if suspects.shape[1] and (subject := sample.subject_classes(space)) is not None:
        features, widths = erasure(sample.pooled), sample.backbone.part_widths
        directions = misleading_directions(features, widths, suspects, sample.labels, answers, subject)
    return *fit_concept_probe(sample.pooled, removed), directions
