"""DiSENN: SENN whose concepts are the posterior means of a beta-VAE, which is first trained alone."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName, Update
from trainer.models.decoder import Decoder
from trainer.models.relevance import SennModel
from trainer.models.spec import ModelSpec
from trainer.objectives.robustness import robustness_loss
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, joined


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    beta: NonNegativeFloat = 4.0
    """Weight of the KL term once the classifier has joined; before that it is 1."""
    autoencoder_share: Share = 0.1
    """Share of the steps in which the VAE trains alone."""
    lambda_robustness: NonNegativeFloat = 1e-3
    """Weight of the Jacobian term."""
    robustness_every: PositiveInt = 1
    """Steps between Jacobian terms."""


class Disenn(Method):
    second_derivatives = True
    needs_pixels = "rebuilds them"
    model: SennModel

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.concepts = len(self.model.concept_names)
        self.decoder = Decoder(self.concepts, spec.image_size)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> SennModel:
        return SennModel(spec, settings.concepts or spec.classes, variational=True)

    def streams(self) -> dict[StreamName, Need]:
        draws = self.concepts + self.spec.classes
        return {"source": Need(random_draws=draws), "labelled": Need(random_draws=draws, optional=True)}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        return 2 * sum(batch_sizes.values())

    def updates(self, step: Step) -> list[Update]:
        alone = step.progress < self.settings.autoencoder_share
        return [Update(self.autoencoder_alone if alone else self, self.parameters())]

    def autoencoder_alone(self, batches: Batches, step: Step) -> Losses:
        images, _, draws = joined(batches.values())
        return Losses(self._autoencode(images, draws)[1])

    def _autoencode(self, images: Tensor, draws: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        mean, log_variance = at_least_float32(self.model.concept_network(images)).chunk(2, 1)
        sample = mean + (log_variance / 2).exp() * torch.special.ndtri(draws[:, : self.concepts].clamp(min=1e-7))
        return mean, {
            "reconstruction": F.mse_loss(at_least_float32(self.decoder(sample)), images.detach()),
            "kl": (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2,
        }

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, (images, labels, draws) = self.settings, joined(batches.values())
        measured = step.index % settings.robustness_every == 0
        concepts, terms = self._autoencode(images.requires_grad_(measured), draws)
        relevance = self.model.relevance_network(images)
        logits = self.model.classify(concepts, relevance)
        terms |= {"class": class_loss(logits, labels), "robustness": torch.zeros((), device=images.device)}
        if measured:
            terms["robustness"] = robustness_loss(images, logits, concepts, relevance, draws[:, self.concepts :])
        weights = {"kl": settings.beta, "robustness": settings.lambda_robustness}
        return Losses(terms, weights, {"labelled_accuracy": accuracy(logits, labels)})
