"""S+T: a plain classifier on the source and the few labelled target images; with no shots, source only."""

from torch import nn

from trainer.config import PositiveInt, Section
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.backbones import build_backbone
from trainer.models.classifier import BlackBox
from trainer.models.heads import cosine_neck
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, class_loss, joined


class Settings(Section):
    head_width: PositiveInt = 512
    """Width of the layer before the cosine classifier."""


class SourceTarget(Method):
    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> BlackBox:
        backbone, width = build_backbone(spec), settings.head_width
        return BlackBox(backbone, cosine_neck(backbone.width, width), nn.Linear(width, spec.classes, bias=False))

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "labelled": Need(optional=True)}

    def forward(self, batches: Batches, step: Step) -> Losses:
        images, labels, _ = joined(batches.values())
        logits = self.model(images).logits
        return Losses({"class": class_loss(logits, labels)}, statistics={"labelled_accuracy": accuracy(logits, labels)})
