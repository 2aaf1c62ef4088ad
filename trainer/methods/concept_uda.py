"""Concept-based unsupervised domain adaptation with relaxed alignment (paper 1)."""

import functools
import math
from typing import Literal

import torch
from torch import nn

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName, Update
from trainer.models.concept_embedding import ConceptEmbeddingModel, SharedMixer
from trainer.models.discriminator import discriminator
from trainer.models.spec import ModelSpec
from trainer.objectives.alignment import adversarial_alignment
from trainer.objectives.harmonisation import harmonised_weights
from trainer.objectives.supervised import (
    accuracy,
    class_loss,
    concept_loss,
    concepts_of,
    labels_of,
    random_interventions,
    swap_loss,
)


class Settings(Section):
    embedding_size: PositiveInt = 64
    """Size of each concept's positive and negative embedding."""
    shared_scorer: bool = False
    """One scorer for all concepts, as in the paper's text. The authors' code has one for each."""
    discriminator_width: PositiveInt = 512
    """Width of the discriminator's two hidden layers."""
    discriminator_lr_scale: PositiveFloat = 1.0
    """The discriminator's rate over `optim.lr`: alpha_1 / alpha_2 of Algorithm 1. The authors' code has 1."""
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
    lambda_d: NonNegativeFloat = 0.1
    """Weight of alignment; 0 turns it off."""
    alignment: Literal["relaxed", "uniform", "uncapped"] = "relaxed"
    """The encoder works against the discriminator while its loss is under tau, under ln 2, or always."""
    tau: PositiveFloat = 0.6
    """The threshold of relaxed alignment; a discriminator at chance has the loss ln 2 = 0.693."""
    randint: Share = 0.0
    """Probability that a source concept is replaced by its label in training, as in concept embedding models."""
    lambda_swap: NonNegativeFloat = 0.0
    """Weight of the swap loss, which makes the class obey corrected concepts. It is not in the paper."""
    harmonise: Literal["none", "gh", "gh++"] = "none"
    """Weigh the alignment gradient and the others anew where they conflict. The paper leaves it as future work."""


class ConceptUda(Method):
    needs_concept_labels = True
    static_step = True
    model: ConceptEmbeddingModel
    settings: Settings

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.discriminator = discriminator(self.model.width, settings.discriminator_width)
        self.cap = {"relaxed": settings.tau, "uniform": math.log(2), "uncapped": None}[settings.alignment]

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel:
        model = ConceptEmbeddingModel(spec, settings.embedding_size)
        if settings.shared_scorer:
            model.mixer = SharedMixer(settings.embedding_size)
        return model

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(random_draws=self.spec.concepts if self.settings.randint else 0), "target": Need()}

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        return {self.discriminator: self.settings.discriminator_lr_scale}

    def updates(self, step: Step) -> list[Update] | None:
        if self.settings.harmonise == "none":
            return None
        weigh = functools.partial(harmonised_weights, variant=self.settings.harmonise)
        return [Update(self, self.parameters(), apart="discriminator", weigh=weigh)]

    def forward(self, batches: Batches, step: Step) -> Losses:
        source = batches["source"]
        labels, sources = labels_of(source), len(source.index)
        # One pass, so that batch norm sees both domains together.
        images = torch.cat([source.views["train"], batches["target"].views["train"]])
        intervention = random_interventions(source, self.settings.randint, len(images))
        features = self.model.backbone(images)
        embedding, concept_logits = self.model.mix(self.model.embeddings(features), *intervention)
        logits = self.model.head(embedding[:sources])
        alignment = adversarial_alignment(self.discriminator, embedding, sources, self.settings.lambda_d, self.cap)
        terms = {
            "class": class_loss(logits, labels),
            "concept": concept_loss(concept_logits[:sources], concepts_of(source)),
            "discriminator": alignment.loss,
        }
        if self.settings.lambda_swap:
            terms["swap"] = swap_loss(self.model, features[:sources], source)
        return Losses(
            terms,
            weights={"concept": self.settings.lambda_c, "swap": self.settings.lambda_swap},
            statistics={
                "source_accuracy": accuracy(logits, labels),
                "discriminator_accuracy": alignment.accuracy,
                "gate_open": alignment.gate,
            },
        )
