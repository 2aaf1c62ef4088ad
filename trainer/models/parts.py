"""A concept bottleneck whose concepts are each found in one region of the image, with a few of them to a class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.backbone import Backbone
from trainer.models.classifier import Classifier, Prediction, replace_where
from trainer.models.erasure import Erasure
from trainer.models.regions import Regions
from trainer.models.spec import ModelSpec

HEAD_GAIN = 20.0
"""The head's weights are stored this many times smaller, so that one learning rate suits them and the detectors."""


class Detectors(nn.Module):
    """A concept's logit in a region rises with the cosine between the two, once regions are whitened."""

    centre: Tensor
    whitener: Tensor
    slopes: Tensor

    def __init__(self, width: int, concepts: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("whitener", torch.eye(width))
        self.register_buffer("slopes", torch.ones(concepts))
        self.directions = nn.Parameter(torch.zeros(concepts, width))
        self.thresholds = nn.Parameter(torch.zeros(concepts))

    def whitened(self, regions: Tensor) -> Tensor:
        return F.normalize((regions - self.centre) @ self.whitener, dim=-1)

    def forward(self, whitened: Tensor) -> tuple[Tensor, Tensor]:
        """The logits [B, regions, K], and the directions, which under ZeRO only this call may read."""
        directions = F.normalize(self.directions, dim=1)
        return (whitened @ directions.T - self.thresholds) * self.slopes, directions


class SparseHead(nn.Linear):
    wiring: Tensor
    """[classes, K]: 1 where the class reads the concept."""

    def __init__(self, labelled: int, parts: int, classes: int) -> None:
        super().__init__(labelled + parts, classes)
        self.labelled = labelled
        self.register_buffer("wiring", torch.ones(classes, labelled + parts))

    def weights(self) -> Tensor:
        """Those of parts are never negative, so that a class is told by what it has."""
        signed = torch.cat([self.weight[:, : self.labelled], self.weight[:, self.labelled :].abs()], 1)
        return HEAD_GAIN * signed * self.wiring

    def forward(self, concepts: Tensor) -> Tensor:
        """A concept that is in doubt adds nothing, and an absent one takes away what a present one adds."""
        return F.linear(concepts - 0.5, self.weights(), HEAD_GAIN * self.bias)


class PartModel(Classifier):
    class_reads_concepts = True

    def __init__(self, spec: ModelSpec, backbone: Backbone) -> None:
        super().__init__()
        assert spec.parts is not None
        self.concept_names, self.labelled_concepts = spec.concept_names + spec.parts, spec.concepts
        self.backbone = backbone
        self.detectors = Detectors(backbone.region_width, len(self.concept_names))
        self.head = SparseHead(spec.concepts, len(spec.parts), spec.classes)
        self.erasure = Erasure(backbone.width)

    def encode(self, images: Tensor) -> Tensor:
        """The concepts' logits [B, K]: each one's highest over the regions."""
        return self.in_regions(self.backbone.regions(images)).amax(1)

    def in_regions(self, regions: Regions) -> Tensor:
        return self.detectors(self.detectors.whitened(regions.features))[0]

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        concepts = replace_where(code.float().sigmoid(), override, mask)
        return Prediction(self.head(concepts), concepts, concepts)

    def logit_layers(self) -> list[nn.Linear]:
        return [self.head]

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        return (code[0].sigmoid() - 0.5) * self.head.weights()[label], HEAD_GAIN * self.head.bias[label]


def part_model_in(model: nn.Module) -> PartModel | None:
    return next((own for own in model.modules() if isinstance(own, PartModel)), None)
