"""MCD: two heads learn to disagree on the target, and the backbone learns to make them agree."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainer.collectives import mean_over_ranks
from trainer.config import NonNegativeFloat, PositiveInt, Section, Share
from trainer.errors import InputError
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName, Update
from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction
from trainer.models.heads import normalised_layer
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, labels_of


class Settings(Section):
    width: PositiveInt = 1024
    """Width of each head's two hidden layers."""
    dropout: Share = 0.5
    """Dropout before each of them."""
    eta: NonNegativeFloat = 0.3
    """Weight of the discrepancy; published values are 0.3 for digits and 10 to 30 for photos."""
    balance: NonNegativeFloat = 0.03
    """Weight of the term that spreads the target's predictions over the classes."""
    backbone_updates: PositiveInt = 4
    """Updates of the backbone against the discrepancy in each step."""


class TwoHeads(Classifier):
    """Answers with the mean of the heads' probabilities."""

    def __init__(self, spec: ModelSpec, width: int, dropout: float) -> None:
        super().__init__()
        self.backbone = build_backbone(spec)
        self.heads = nn.ModuleList(
            nn.Sequential(
                *(nn.Dropout(dropout), normalised_layer(self.backbone.width, width)),
                *(nn.Dropout(dropout), normalised_layer(width, width)),
                nn.Linear(width, spec.classes),
            )
            for _ in range(2)
        )

    def encode(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def both(self, features: Tensor) -> Tensor:
        """Logits [2, B, classes]."""
        return at_least_float32(torch.stack([head(features) for head in self.heads]))

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        return Prediction(self.both(code).log_softmax(2).logsumexp(0) - math.log(2), code[:, :0], code)


def discrepancy(logits: Tensor) -> Tensor:
    first, second = logits.softmax(2)
    return (first - second).abs().mean()


class Mcd(Method):
    needs_pixels = "adapts by training the backbone"
    model: TwoHeads

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        if not any(parameter.requires_grad for parameter in self.model.backbone.parameters()):
            raise InputError("network.frozen_layers: mcd adapts by training the backbone. Leave a layer unfrozen.")

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> TwoHeads:
        return TwoHeads(spec, settings.width, settings.dropout)

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "target": Need()}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        return 2 * sum(batch_sizes.values()) + self.settings.backbone_updates * batch_sizes["target"]

    def updates(self, step: Step) -> list[Update]:
        agreeing = [Update(self.agree, self.model.backbone.parameters()) for _ in range(self.settings.backbone_updates)]
        return [Update(self, self.parameters()), Update(self.disagree, self.model.heads.parameters()), *agreeing]

    def forward(self, batches: Batches, step: Step) -> Losses:
        return self._classify(self.model.both(self._features(batches)), batches)

    def disagree(self, batches: Batches, step: Step) -> Losses:
        with torch.no_grad():
            features = self._features(batches)
        logits = self.model.both(features)
        terms, weights, statistics = self._classify(logits, batches)
        terms["disagreement"] = discrepancy(logits[:, len(batches["source"]) :])
        return Losses(terms, {**weights, "disagreement": -self.settings.eta}, statistics)

    def agree(self, batches: Batches, step: Step) -> Losses:
        logits = self.model.both(self.model.encode(batches["target"].views["train"]))
        return Losses({"discrepancy": discrepancy(logits)}, {"discrepancy": self.settings.eta})

    def _features(self, batches: Batches) -> Tensor:
        return self.model.encode(torch.cat([batches[name].views["train"] for name in ("source", "target")]))

    def _classify(self, logits: Tensor, batches: Batches) -> Losses:
        labels = labels_of(batches["source"])
        source, target = logits[:, : len(labels)], logits[:, len(labels) :]
        terms = {
            "class": class_loss(source[0], labels) + class_loss(source[1], labels),
            "balance": -(mean_over_ranks(target.softmax(2).mean(1)) + 1e-6).log().mean(1).sum(),
        }
        return Losses(terms, {"balance": self.settings.balance}, {"source_accuracy": accuracy(source[0], labels)})
