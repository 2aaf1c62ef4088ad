"""A sample of both domains with its stored features, from which `adapt` builds its head."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation import dictionary, shortcuts
from trainer.adaptation.kinds import sample_size, some_of_each
from trainer.adaptation.labelled import Features
from trainer.models.backbone import Backbone
from trainer.models.parts import Detectors
from trainer.models.regions import Regions

_FOLDS, _FEWEST_OF_A_CLASS = 5, 8


class Sample(NamedTuple):
    """The labelled images come first, and then the target's."""

    labelled: ImageSet
    target: ImageSet | None
    target_rows: np.ndarray
    """Their places in the whole target."""
    stored: Tensor
    backbone: Backbone

    @classmethod
    def of(cls, images: Mapping[str, ImageSet], features: Features, backbone: Backbone) -> "Sample":
        size, sets = sample_size(len(images["source"].class_names)), (images.get(own) for own in ("source", "labelled"))
        some = [own.subset(some_of_each(own.labels, own.content_ids, size, _FEWEST_OF_A_CLASS)) for own in sets if own]
        labelled, target = ImageSet.joined(some), images.get("target")
        rows = np.argsort(target.content_ids if target else [], kind="stable")[:size]
        target = target and target.subset(rows)
        return cls(labelled, target, rows, torch.cat([features(own) for own in (labelled, target) if own]), backbone)

    @property
    def pooled(self) -> Tensor:
        return self.stored[:, : self.backbone.width]

    @property
    def regions(self) -> Regions:
        return self.backbone.regions(self.stored)

    @property
    def labels(self) -> Tensor:
        return torch.tensor(self.labelled.labels, device=self.stored.device).long()

    @property
    def is_target(self) -> Tensor:
        return torch.arange(len(self.stored), device=self.stored.device) >= len(self.labelled)

    @property
    def is_held_out(self) -> Tensor:
        ids = np.concatenate([own.content_ids for own in (self.labelled, self.target) if own])
        return torch.from_numpy(ids % np.uint64(_FOLDS) == 0).to(self.stored.device)

    def region_space(self) -> Detectors:
        """As yet without concepts."""
        detectors, both = (
            Detectors(self.backbone.region_width, 0),
            self.regions.features.tensor_split([len(self.labelled)]),
        )
        detectors.centre, detectors.whitener = dictionary.region_space(*both)
        return detectors

    def subject_classes(self, space: Detectors | None = None) -> Tensor | None:
        if not self.target:
            return None
        whitened = (space or self.region_space()).whitened(self.regions.features)
        return shortcuts.subject_classes(whitened, self.regions.outwards, self.labels, len(self.labelled.class_names))
