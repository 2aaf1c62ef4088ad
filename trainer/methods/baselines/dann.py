"""DANN: a discriminator on the features, whose gradient reaches the encoder reversed."""

import torch
from torch import Tensor, nn

from trainer.config import NonNegativeFloat, PositiveInt, Section
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.backbones import build_backbone
from trainer.models.classifier import BlackBox
from trainer.models.discriminator import discriminator
from trainer.models.heads import normalised_layer
from trainer.models.spec import ModelSpec
from trainer.objectives.alignment import adversarial_alignment, rising
from trainer.objectives.supervised import accuracy, class_loss, labels_of


class Settings(Section):
    width: PositiveInt = 256
    """Width of the bottleneck that the classifier and the discriminator read."""
    discriminator_width: PositiveInt = 1024
    """Width of the discriminator's two hidden layers."""
    lambda_d: NonNegativeFloat = 1.0
    """The factor on the reversed gradient rises from 0 towards this."""


class Dann(Method):
    model: BlackBox

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.discriminator = discriminator(settings.width, settings.discriminator_width)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> BlackBox:
        backbone, width = build_backbone(spec), settings.width
        return BlackBox(backbone, normalised_layer(backbone.width, width), nn.Linear(width, spec.classes))

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "target": Need()}

    def features(self, batches: Batches) -> Tensor:
        """The source's rows, then the target's."""
        return self.model.encode(torch.cat([batches[name].views["train"] for name in ("source", "target")]))

    def forward(self, batches: Batches, step: Step) -> Losses:
        return self.losses(self.features(batches), batches, step)

    def losses(self, features: Tensor, batches: Batches, step: Step) -> Losses:
        labels = labels_of(batches["source"])
        logits, weight = self.model.head(features[: len(labels)]), self.settings.lambda_d * rising(step.progress)
        alignment = adversarial_alignment(self.discriminator, features, len(labels), weight)
        return Losses(
            {"class": class_loss(logits, labels), "discriminator": alignment.loss},
            statistics={"source_accuracy": accuracy(logits, labels), "discriminator_accuracy": alignment.accuracy},
        )
