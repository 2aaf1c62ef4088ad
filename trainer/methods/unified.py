"""A concept embedding model that teaches itself the target, with or without concept labels and target labels.

The student learns from strong views. The teacher, its running average, answers on weak views and is what is stored.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch, ImageSet, View
from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share
from trainer.errors import InputError
from trainer.methods.base import Average, Batches, Losses, Method, Need, Step, StreamName
from trainer.models.classifier import Prediction
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.discriminator import discriminator
from trainer.models.spec import ModelSpec
from trainer.objectives.alignment import adversarial_alignment
from trainer.objectives.consistency import RunningMeans, class_consistency, concept_consistency, pseudo_labels
from trainer.objectives.contrast import Narrowing, contrastive_loss
from trainer.objectives.supervised import (
    accuracy,
    at_least_float32,
    class_loss,
    concept_loss,
    concept_swap_loss,
    labels_of,
)


class Settings(Section):
    discovered: NonNegativeInt | None = None
    """Concepts to discover beside the labelled ones; by default as many as it takes to tell the classes apart."""
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 2.0
    """Weight of the concept loss."""
    lambda_swap: NonNegativeFloat = 0.5
    """Weight of the swap loss, which makes the class follow from the concepts."""
    lambda_d: NonNegativeFloat = 0.1
    """Weight of relaxed alignment."""
    tau: PositiveFloat = 0.6
    """The student works against the discriminator while the discriminator's loss is under this."""
    discriminator_width: PositiveInt = 128
    """Width of the discriminator's two hidden layers."""
    lambda_contrast: NonNegativeFloat = 0.1
    """Weight of NT-Xent between the student's and the teacher's concept embeddings."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    contrast_width: PositiveInt = 256
    """Wider concept embeddings are projected to this many numbers for NT-Xent, which all ranks exchange."""
    lambda_class: NonNegativeFloat = 1.0
    """Weight of the teacher's confident classes on the target."""
    lambda_concepts: NonNegativeFloat = 1.0
    """Weight of the teacher's concepts for those images."""
    lambda_grounding: NonNegativeFloat = 1.0
    """Weight of their classes' mean concepts."""
    threshold: Share = 0.8
    """The probability from which the teacher counts as confident."""
    balance: PositiveFloat = 10.0
    """The largest factor on the odds of a class that the teacher names too often or too seldom; 1: none."""
    ramp: Share = 0.25
    """Share of the steps over which the three losses on the teacher's answers rise to their weights."""
    teacher_decay: Share = 0.99
    """Share of the teacher that a step keeps; 0 makes it a copy of the student."""


class Unified(Method):
    auto_backbones = ("compact", "resnet18")
    model: ConceptEmbeddingModel
    settings: Settings

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.student = copy.deepcopy(self.model)
        self.model.requires_grad_(False)
        self.discriminator = discriminator(self.model.width, settings.discriminator_width)
        self.narrow = Narrowing(self.model.width, settings.contrast_width)
        self.class_shares = RunningMeans(2, spec.classes, rate=0.02)  # the teacher's, on the source and the target
        self.prototypes = RunningMeans(spec.classes, len(self.model.concept_names), rate=0.05)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel:
        # Twice the bits that number the classes; without any labelled concept, room for one concept a class.
        enough = 2 * math.ceil(math.log2(spec.classes)) if spec.concepts else max(16, spec.classes)
        discovered = max(0, enough - spec.concepts) if settings.discovered is None else settings.discovered
        if not spec.concepts + discovered:
            raise InputError("unified.discovered is 0 and the source has no concept labels. Raise it, or give a table.")
        return ConceptEmbeddingModel(spec, settings.embedding_size, discovered)

    def streams(self) -> dict[StreamName, Need]:
        views = ("train", "strong")
        return {"source": Need(views), "labelled": Need(views, optional=True), "target": Need(views, optional=True)}

    def setup(self, images: Mapping[str, ImageSet], view: View, seed: int) -> dict[str, Any]:
        self.discriminator.requires_grad_("target" in images and self.settings.lambda_d > 0)
        return {}

    def averages(self, step: Step) -> list[Average]:
        decay = min(self.settings.teacher_decay, step.index / (step.index + 10))  # soon forgets the random start
        return [Average(self.model, self.student, 1 - decay)]

    def after_step(self, step: Step) -> None:
        self.class_shares.update()
        self.prototypes.update()

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, student, rows = self.settings, self.student, len(batches["source"])
        supervised = [batches[name] for name in ("source", "labelled") if name in batches]
        every = supervised + ([batches["target"]] if "target" in batches else [])
        weak, strong = (torch.cat([batch.views[view] for batch in every]) for view in ("train", "strong"))
        with torch.no_grad():
            teacher = self.model(weak)
        features = student.backbone(strong)
        embedding, concept_logits = student.mix(student.embeddings(features))
        logits = student.head(embedding)

        labels = torch.cat([labels_of(batch) for batch in supervised])
        truth, known = torch.cat([self._true_concepts(batch) for batch in supervised]), len(labels)
        terms = {"class": class_loss(logits[:known], labels)}
        statistics = {"labelled_accuracy": accuracy(logits[:known], labels)}
        if self.spec.concepts:
            terms["concept"] = concept_loss(concept_logits[:known], truth)
        if settings.lambda_swap:
            concepts = torch.where(truth >= 0, truth, at_least_float32(concept_logits[:known]).sigmoid())
            terms["swap"] = concept_swap_loss(student, features[:known], concepts, labels)
        if settings.lambda_contrast:
            own, wanted = (self.narrow(values).unflatten(0, (-1, rows)) for values in (embedding, teacher.features))
            terms["contrast"] = contrastive_loss(own, wanted, settings.temperature)
        self.prototypes.add(torch.where(truth >= 0, truth, teacher.concepts[:known]), labels)
        if "target" in batches:
            if settings.lambda_d:
                alignment = adversarial_alignment(self.discriminator, embedding, rows, settings.lambda_d, settings.tau)
                terms["discriminator"] = alignment.loss
            taught, statistics["confident"] = self._teach(logits[known:], concept_logits[known:], teacher)
            terms |= taught
        return Losses(terms, self._weights(step), statistics)

    def _true_concepts(self, batch: Batch) -> Tensor:
        """-1 where a concept is unknown or discovered."""
        given = batch.random[:, :0] if batch.concepts is None else batch.concepts
        return F.pad(given, (0, len(self.model.concept_names) - given.shape[1]), value=-1)

    def _teach(self, logits: Tensor, concept_logits: Tensor, teacher: Prediction) -> tuple[dict[str, Tensor], Tensor]:
        """The losses of the student's target rows, and the share of them that the teacher is sure of."""
        settings, rows = self.settings, len(logits)
        on_source, on_target, concepts = teacher.logits[:rows], teacher.logits[-rows:], teacher.concepts[-rows:]
        guess = pseudo_labels(on_target, self.class_shares.means, settings.balance, settings.threshold)
        grounded = guess.confident & self.prototypes.seen[guess.labels]
        terms = {
            "class_consistency": class_consistency(logits, guess),
            "concept_consistency": concept_consistency(concept_logits, concepts, guess.confident),
            "grounding": concept_consistency(concept_logits, self.prototypes.means[guess.labels], grounded),
        }
        domains = torch.arange(2 * rows, device=logits.device) // rows
        self.class_shares.add(at_least_float32(torch.cat([on_source, on_target])).softmax(1), domains)
        self.prototypes.add(concepts, guess.labels, counted=guess.confident)
        return terms, guess.confident.float().mean()

    def _weights(self, step: Step) -> dict[str, float]:
        settings = self.settings
        ramp = min(1.0, step.progress / settings.ramp) if settings.ramp else 1.0
        return {
            "concept": settings.lambda_c,
            "swap": settings.lambda_swap,
            "contrast": settings.lambda_contrast,
            "class_consistency": settings.lambda_class * ramp,
            "concept_consistency": settings.lambda_concepts * ramp,
            "grounding": settings.lambda_grounding * ramp,
        }
