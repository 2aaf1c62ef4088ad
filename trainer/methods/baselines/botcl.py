"""BotCL: attention slots as concepts, on a backbone that is first trained as a plain classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import gather_rows
from trainer.config import NonNegativeFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName, Update
from trainer.models.slots import SlotModel
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, joined


class Settings(Section):
    concepts: PositiveInt = 20
    """How many concepts to discover."""
    classifier_share: Share = 0.3
    """Share of the steps in which the backbone trains as a plain classifier."""
    frozen_share: Share = 0.5
    """Share of the backbone's layers, from the lowest, that no longer train after that."""
    lambda_retrieval: NonNegativeFloat = 0.1
    """Weight of the pull between classmates' concepts, and the push between others'."""
    lambda_quantisation: NonNegativeFloat = 0.1
    """Weight of the pull of each concept towards 0 or 1."""
    lambda_area: NonNegativeFloat = 0.1
    """Weight of the mean attention."""
    lambda_consistency: NonNegativeFloat = 0.05
    """Weight of the reward for a concept attending to like features in all its images."""
    lambda_distinctiveness: NonNegativeFloat = 0.01
    """Weight of the cosine between different concepts' features."""


def retrieval_loss(codes: Tensor, labels: Tensor) -> Tensor:
    """`codes` lie in -1..1. Pairs of one class, and of two, each weigh the inverse of their share."""
    similarity, same = 10 / 32 * codes @ codes.T, labels[:, None] == labels
    losses = F.softplus(similarity) - same * similarity
    return (losses * same).sum() / same.sum() + (losses * ~same).sum() / (~same).sum().clamp(min=1)


def feature_cosines(attended: Tensor, attention: Tensor) -> tuple[Tensor, Tensor]:
    """Consistency and distinctiveness of `attended` [N, K, D], over the images with above-average `attention`."""
    chosen = (attention > attention.mean(0)).to(attended.dtype)[..., None]
    counts = chosen.sum((0, 2))
    within = (F.normalize(attended, dim=2) * chosen).sum(0).square().sum(1) / counts.square().clamp(min=1)
    means, used = F.normalize((attended * chosen).sum(0), dim=1), (counts > 0).sum()
    between = (means.sum(0).square().sum() - means.square().sum()) / (used * (used - 1)).clamp(min=1)
    return within.sum() / used.clamp(min=1), between


class Botcl(Method):
    needs_pixels = "attends to places in them"
    model: SlotModel

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.plain_head = nn.Linear(self.model.channels, spec.classes)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> SlotModel:
        return SlotModel(spec, settings.concepts)

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "labelled": Need(optional=True)}

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        return {self.model.head: 10}  # as in cbm

    def updates(self, step: Step) -> list[Update]:
        if step.progress < self.settings.classifier_share:
            return [Update(self.plain_classifier, self.parameters())]
        layers = self.model.backbone.layers()
        frozen = {parameter for layer in layers[: int(self.settings.frozen_share * len(layers))] for parameter in layer}
        return [Update(self, (parameter for parameter in self.parameters() if parameter not in frozen))]

    def plain_classifier(self, batches: Batches, step: Step) -> Losses:
        images, labels, _ = joined(batches.values())
        logits = self.plain_head(self.model.backbone.feature_map(images).mean((2, 3)))
        return Losses({"plain_class": class_loss(logits, labels)})

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, (images, labels, _) = self.settings, joined(batches.values())
        attention, features = map(at_least_float32, self.model.attend(images))
        concepts = attention.sum(2).tanh()
        logits, codes = self.model.head(concepts), 2 * concepts - 1
        with torch.autocast(images.device.type, enabled=False):
            consistency, distinctiveness = feature_cosines(*map(gather_rows, (attention @ features, attention.sum(2))))
            retrieval = retrieval_loss(gather_rows(codes), gather_rows(labels))
        terms = {
            "retrieval": retrieval,
            "quantisation": (codes.abs() - 1).square().mean(),
            "area": attention.mean(),
            "consistency": -consistency,
            "distinctiveness": distinctiveness,
        }
        weights = {name: getattr(settings, f"lambda_{name}") for name in terms}
        terms["class"] = class_loss(logits, labels)
        return Losses(terms, weights, {"labelled_accuracy": accuracy(logits, labels)})
