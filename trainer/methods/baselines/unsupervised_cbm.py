"""CBM-AUC as paper 2 runs it: the classes serve as labelled concepts, beside a few of as many discovered ones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import from_previous_row
from trainer.config import NonNegativeFloat, PositiveInt, Section
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.backbones import build_backbone
from trainer.models.classifier import discovered_names
from trainer.models.decoder import Decoder
from trainer.models.heads import normalised_layer, perceptron
from trainer.models.relevance import RelevanceModel
from trainer.models.spec import ModelSpec
from trainer.objectives.robustness import NO_ZERO, robustness_loss
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, joined


class Settings(Section):
    width: PositiveInt = 512
    """Width of the discriminator; the relevance network's layers have twice, once and half this."""
    lambda_match: NonNegativeFloat = 0.5
    """Weight of the discriminator, which tells whether concepts and features are of the same image."""
    lambda_robustness: NonNegativeFloat = 1e-3
    """Weight of SENN's Jacobian term, taken with respect to the features."""


class AdditionalConcepts(RelevanceModel):
    def __init__(self, spec: ModelSpec, width: int) -> None:
        super().__init__()
        classes, last = spec.classes, math.ceil(width / 2)
        self.concept_names = tuple(f"is_{name}" for name in spec.class_names) + discovered_names(classes)
        self.backbone = build_backbone(spec)
        self.score = nn.Linear(self.backbone.width, 2 * classes)
        self.relevance = nn.Sequential(
            normalised_layer(self.backbone.width, 2 * width, nn.Mish),
            normalised_layer(2 * width, width, nn.Mish),
            normalised_layer(width, last, nn.Mish),
            nn.Linear(last, 2 * classes * classes),
            nn.Unflatten(1, (2 * classes, classes)),
        )

    def concepts(self, features: Tensor) -> Tensor:
        """Of the discovered ones, only the larger half is kept."""
        labelled, found = self.score(features).chunk(2, 1)
        smallest_kept = found.topk(math.ceil(found.shape[1] / 2)).values[:, -1:]
        return torch.cat([F.leaky_relu(labelled), found * (found >= smallest_kept)], 1)

    def encode(self, images: Tensor) -> Tensor:
        features = self.backbone(images)
        return self.join(self.concepts(features), self.relevance(features))


class UnsupervisedCbm(Method):
    no_zero = NO_ZERO
    second_derivatives = True
    needs_pixels = "rebuilds them"
    model: AdditionalConcepts

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        concepts, width = 2 * spec.classes, settings.width
        self.matcher = perceptron(self.model.backbone.width + concepts, width, width, 1, activation=nn.Mish)
        self.decoder = Decoder(concepts, spec.image_size)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> AdditionalConcepts:
        return AdditionalConcepts(spec, settings.width)

    def streams(self) -> dict[StreamName, Need]:
        draws = self.spec.classes
        return {"source": Need(random_draws=draws), "labelled": Need(random_draws=draws, optional=True)}

    def forward(self, batches: Batches, step: Step) -> Losses:
        (images, labels, draws), classes = joined(batches.values()), self.spec.classes
        features = self.model.backbone(images).requires_grad_()  # also when every layer is frozen
        concepts, relevance = self.model.concepts(features), self.model.relevance(features)
        logits = self.model.classify(concepts, relevance)
        same, other = (
            at_least_float32(self.matcher(torch.cat([rows, concepts], 1)))
            for rows in (features, from_previous_row(features))
        )
        terms = {
            "class": class_loss(logits, labels),
            "concept": (at_least_float32(concepts[:, :classes]) - F.one_hot(labels, classes)).square().sum(1).mean(),
            "match": (same - 1).square().mean() + other.square().mean(),
            "robustness": robustness_loss(features, logits, concepts, relevance, draws),
            "reconstruction": F.mse_loss(at_least_float32(self.decoder(concepts)), images),
        }
        weights = {"match": self.settings.lambda_match, "robustness": self.settings.lambda_robustness}
        return Losses(terms, weights, {"labelled_accuracy": accuracy(logits, labels)})
