"""SENN: concepts from an autoencoder, and relevances that must act as the classifier's local slope."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F

from trainer.collectives import sum_over_ranks
from trainer.config import NonNegativeFloat, PositiveInt, Section
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.decoder import Decoder
from trainer.models.relevance import SennModel
from trainer.models.spec import ModelSpec
from trainer.objectives.robustness import NO_ZERO, robustness_loss
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, joined


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    lambda_robustness: NonNegativeFloat = 1e-4
    """Weight of the Jacobian term."""
    robustness_every: PositiveInt = 1
    """Steps between Jacobian terms; paper 2 uses 10 with ResNet-34."""
    exact_jacobian: bool = False
    """One backward pass for each class, in place of one along random signs."""
    sparsity: NonNegativeFloat = 2e-5
    """Weight of the concepts' L1 norm, summed over the batch."""


class Senn(Method):
    no_zero = NO_ZERO
    second_derivatives = True
    needs_pixels = "rebuilds them"
    model: SennModel

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.decoder = Decoder(len(self.model.concept_names), spec.image_size)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> SennModel:
        return SennModel(spec, settings.concepts or spec.classes)

    def streams(self) -> dict[StreamName, Need]:
        draws = self.spec.classes
        return {"source": Need(random_draws=draws), "labelled": Need(random_draws=draws, optional=True)}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        return 2 * sum(batch_sizes.values())

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, (images, labels, draws) = self.settings, joined(batches.values())
        measured = step.index % settings.robustness_every == 0
        images.requires_grad_(measured)
        concepts, relevance = self.model.concept_network(images), self.model.relevance_network(images)
        logits = self.model.classify(concepts, relevance)
        robustness = torch.zeros((), device=images.device)
        if measured:
            robustness = robustness_loss(
                images, logits, concepts, relevance, None if settings.exact_jacobian else draws
            )
        terms = {
            "class": class_loss(logits, labels),
            "robustness": robustness,
            "reconstruction": F.mse_loss(at_least_float32(self.decoder(concepts)), images.detach()),
            "sparsity": sum_over_ranks(at_least_float32(concepts).abs().sum()),
        }
        weights = {"robustness": settings.lambda_robustness, "sparsity": settings.sparsity}
        return Losses(terms, weights, {"labelled_accuracy": accuracy(logits, labels)})
