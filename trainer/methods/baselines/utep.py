"""UTEP: DANN that attends to the images its discriminator is unsure of, and takes pseudo-labels from the others."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import masked_mean
from trainer.config import NonNegativeFloat, PositiveInt, Share
from trainer.methods.base import Batches, Given, Losses, Step
from trainer.methods.baselines import dann
from trainer.methods.baselines.dann import Dann
from trainer.models.heads import perceptron
from trainer.models.spec import ModelSpec
from trainer.objectives.alignment import rising, scale_gradient
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, labels_of

_DOMAINS = ("source", "target")
_SWEEP_PASSES, _LIVE_PASSES = 10, 3


class Settings(dann.Settings):
    dropout: Share = 0.5
    """The discriminator's dropout, by which its uncertainty is measured."""
    epochs: PositiveInt = 20
    """Parts of a run; before each but the first, every image's uncertainty is measured."""
    lambda_bias: NonNegativeFloat = 0.4
    """The weight of the squared variance rises from 0 towards this."""


class _AlwaysDropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, training=True)


def pseudo_label_loss(probabilities: Tensor, uncertainty: Tensor) -> Tensor:
    """Entropies of the entries that are surely present and surely absent."""
    weighed = (probabilities * (1 - uncertainty[:, None])).clamp(1e-6, 1 - 1e-6)
    present = masked_mean(weighed * weighed.log(), probabilities >= 0.7)
    return -present - masked_mean((1 - weighed) * (1 - weighed).log(), probabilities <= 0.2)


class Utep(Dann):
    def __init__(self, spec: ModelSpec, settings: Any) -> None:
        super().__init__(spec, settings)
        hidden, drop = settings.discriminator_width, _AlwaysDropout(settings.dropout)
        layers = perceptron(settings.width, hidden, hidden, 1)
        self.discriminator = nn.Sequential(*layers[:2], drop, *layers[2:4], drop, layers[4], nn.Flatten(0))

    def prepare(self, given: Given) -> dict[str, Any]:
        device = next(self.parameters()).device
        for domain in _DOMAINS:
            self.register_buffer(f"{domain}_uncertainty", torch.zeros(len(given.images[domain]), device=device))
        return {}

    def variance(self, features: Tensor, passes: int) -> Tensor:
        return at_least_float32(self.discriminator(features.repeat(passes, 1))).sigmoid().view(passes, -1).var(0)

    def before_step(self, step: Step) -> None:
        if step.index and step.begins_epoch(self.settings.epochs):
            for domain in _DOMAINS:
                variance = step.sweep(domain, lambda x: self.variance(self.model.encode(x), _SWEEP_PASSES)[:, None])
                uncertainty = (variance - variance.min()) / variance.max().clamp(min=1e-12)
                self.get_buffer(f"{domain}_uncertainty").copy_(uncertainty[:, 0])

    def losses(self, features: Tensor, batches: Batches, step: Step) -> Losses:
        settings, labels = self.settings, labels_of(batches["source"])
        sources = len(labels)
        source, target = (self.get_buffer(f"{domain}_uncertainty")[batches[domain].index] for domain in _DOMAINS)
        reversal = torch.full((), -settings.lambda_d * rising(step.progress), device=features.device)
        is_target = at_least_float32(self.discriminator(scale_gradient(features, reversal)))
        mistakes = (1 + source) * F.softplus(is_target[:sources]), (1 + target) * F.softplus(-is_target[sources:])
        logits = at_least_float32(self.model.head(features))
        terms = {
            "class": class_loss(logits[:sources], labels),
            "discriminator": torch.cat(mistakes).mean(),
            "bias": self.variance(features, _LIVE_PASSES).square().mean(),
            "pseudo_label": pseudo_label_loss(logits.softmax(1), F.pad(target, (sources, 0))),
        }
        weights = {"bias": settings.lambda_bias * step.epoch(settings.epochs) / settings.epochs}
        return Losses(terms, weights, {"source_accuracy": accuracy(logits[:sources], labels)})
