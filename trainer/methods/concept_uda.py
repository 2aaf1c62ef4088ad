"""Concept-based unsupervised domain adaptation with relaxed alignment (paper 1)."""

import functools
import math

import torch
from torch import nn

from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName, Update
from trainer.methods.settings.concept_uda import Settings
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
