"""A concept embedding model that teaches itself the target, with or without concept labels and target labels.

The student learns from strong views. The teacher, its running average, answers on weak views and is what is stored.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch
from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share
from trainer.errors import InputError
from trainer.methods.base import Average, Batches, Given, Losses, Method, Need, Step, StreamName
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
from trainer.plumbing.memory import memory_limit

_UNSURE = (
    "it stayed too unsure of the target to teach itself (train longer, label a few target images of every class, "
    "or lower --unified.sureness)"
)
_SURENESS_RANGE = 0.15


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
    ramp: Share = 0.2
    """Share of the steps over which alignment and the losses on the teacher's answers rise to their weights."""
    threshold: Share = 0.7
    """The probability from which the teacher counts as confident. It falls to this from 1 during the ramp."""
    every_class: bool = False
    """The target is known to hold every class. That is taken as known when each class has a target label."""
    balance: PositiveFloat = 10.0
    """With every_class: the largest factor on the odds of a class that is named too often or too seldom; 1: none."""
    start: Share = 0.2
    """Without every_class: share of the steps before the ramp begins."""
    wait: NonNegativeInt = 400
    """Without every_class: the fewest steps before the ramp begins, though never more than half the run."""
    sureness: Share = 0.8
    """Without every_class: adapting fades under this mean confidence on the target, and stops 0.15 under it."""
    teacher_decay: Share = 0.99
    """Share of the teacher that a step keeps; 0 makes it a copy of the student."""


def _discovered(spec: ModelSpec, settings: Settings) -> int:
    # Twice the bits that number the classes; without any labelled concept, room for one concept a class.
    # Words may tell no classes apart, so they do not count.
    tabled = spec.concepts - len(spec.word_concepts)
    enough = 2 * math.ceil(math.log2(spec.classes)) if spec.concepts else max(16, spec.classes)
    return max(0, enough - tabled) if settings.discovered is None else settings.discovered


def _check_memory(spec: ModelSpec, settings: Settings) -> None:
    """With one concept a class, the head grows with the square of the classes."""
    concepts = spec.concepts + _discovered(spec, settings)
    weights = concepts * settings.embedding_size * (spec.classes + settings.discriminator_width)
    # At the least, a checkpoint holds the student, the teacher and a momentum. A CPU also trains them, with gradients.
    needed, limit = 4 * weights * (3 if torch.cuda.is_available() else 7), memory_limit()
    if needed > limit:
        raise InputError(
            f"unified.discovered: {concepts:,} concepts for {spec.classes:,} classes need over {needed / 1e9:,.1f} GB "
            f"of memory, and there are {limit / 1e9:,.1f}. Set fewer, as in --unified.discovered "
            f"{max(16, 6 * math.ceil(math.log2(spec.classes)))}, or lower unified.embedding_size."
        )


class Unified(Method):
    auto_backbones = ("compact", "resnet18.tv_in1k")
    static_step = soft_concepts = True
    needs_pixels = "learns from strong views, where adapt does not"
    model: ConceptEmbeddingModel
    settings: Settings

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        _check_memory(spec, settings)
        super().__init__(spec, settings)
        self.student = copy.deepcopy(self.model)
        self.model.requires_grad_(False)
        self.discriminator = discriminator(self.model.width, settings.discriminator_width)
        self.narrow = Narrowing(self.model.width, settings.contrast_width)
        # The teacher's mean prediction and then its mean confidence, on the source and on the target.
        self.class_shares = RunningMeans(2, spec.classes + 1, rate=0.02)
        self.prototypes = RunningMeans(spec.classes, len(self.model.concept_names), rate=0.05)
        self.every_class = settings.every_class
        self.compares_rows = settings.lambda_contrast > 0
        self.prunes_concepts = settings.discovered is None

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel:
        discovered = _discovered(spec, settings)
        if not spec.concepts + discovered:
            raise InputError("unified.discovered is 0 and the source has no concept labels. Raise it, or give a table.")
        return ConceptEmbeddingModel(spec, settings.embedding_size, discovered)

    def streams(self) -> dict[StreamName, Need]:
        needed, optional = (Need(("train", "strong"), optional=own, true_colours=True) for own in (False, True))
        return {"source": needed, "labelled": optional, "target": optional}

    def prepare(self, given: Given) -> dict[str, Any]:
        if given.initial_parts:
            self.student.load_state_dict(self.model.state_dict())
        self.discriminator.requires_grad_("target" in given.images and self.settings.lambda_d > 0)
        if "labelled" in given.images:
            self.every_class |= len(set(given.images["labelled"].labels)) == self.spec.classes
        return {}

    def averages(self, step: Step) -> list[Average]:
        decay = min(self.settings.teacher_decay, step.index / (step.index + 10))  # soon forgets the random start
        return [Average(self.model, self.student, 1 - decay)]

    def after_step(self, step: Step) -> None:
        self.class_shares.update()
        self.prototypes.update()

    def held_back(self) -> str | None:
        is_unsure = not self.every_class and self.class_shares.seen[1] and self._sure() < 0.5
        return _UNSURE if is_unsure else None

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
        truth, known = self._true_concepts(supervised), len(labels)
        # Each slice would take three ops backwards.
        (logits, on_target), (concept_logits, concepts_on_target) = (
            at_least_float32(values).split([known, len(values) - known]) for values in (logits, concept_logits)
        )
        terms = {"class": class_loss(logits, labels)}
        statistics = {"labelled_accuracy": accuracy(logits, labels)}
        if self.spec.concepts:
            terms["concept"] = concept_loss(concept_logits, truth)
        if settings.lambda_swap:
            concepts = torch.where(truth >= 0, truth, concept_logits.sigmoid())
            terms["swap"] = concept_swap_loss(student, features[:known], concepts, labels)
        if settings.lambda_contrast:
            own, wanted = (self.narrow(values).unflatten(0, (-1, rows)) for values in (embedding, teacher.features))
            terms["contrast"] = contrastive_loss(own, wanted, settings.temperature)
        self.prototypes.add(torch.where(truth >= 0, truth, teacher.concepts[:known]), labels)
        trust = self._trust(step)
        if "target" in batches:
            if settings.lambda_d:
                weight = settings.lambda_d * trust
                alignment = adversarial_alignment(self.discriminator, embedding, rows, weight, settings.tau)
                terms["discriminator"] = alignment.loss
            taught, statistics["confident"] = self._teach(on_target, concepts_on_target, teacher, trust)
            statistics["trust"] = torch.as_tensor(trust, device=logits.device)
            terms |= taught
        return Losses(terms, self._weights(trust), statistics)

    def _true_concepts(self, batches: list[Batch]) -> Tensor:
        """-1 where a concept is unknown or discovered."""
        given = torch.cat([batch.random[:, :0] if batch.concepts is None else batch.concepts for batch in batches])
        return F.pad(given, (0, len(self.model.concept_names) - given.shape[1]), value=-1)

    def schedule(self, step: Step) -> dict[str, Any]:
        start = 0 if self.every_class else max(self.settings.start, min(0.5, self.settings.wait / step.total))
        since, ramp = step.progress - start, self.settings.ramp
        return {"risen": min(1.0, max(0.0, since / ramp)) if ramp else float(since >= 0)}

    def _trust(self, step: Step) -> float | Tensor:
        """How far the student adapts, from 0 to 1.

        A teacher's mistakes are taught back, and for good if they name a class that the target lacks. Where that may
        be so, the teacher gets time to learn and must be sure of the target.
        """
        risen = self.scheduled(step)["risen"]
        return risen if self.every_class else risen * self._sure()

    def _sure(self) -> Tensor:
        return ((self.class_shares.means[1, -1] - self.settings.sureness) / _SURENESS_RANGE + 1).clamp(0, 1)

    def _teach(
        self, logits: Tensor, concept_logits: Tensor, teacher: Prediction, trust: float | Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses of the student's target rows, and the share of them that the teacher is sure of."""
        settings, rows = self.settings, len(logits)
        on_source, on_target, concepts = teacher.logits[:rows], teacher.logits[-rows:], teacher.concepts[-rows:]
        shares, balance = self.class_shares.means[:, :-1], settings.balance if self.every_class else 1
        guess = pseudo_labels(on_target, shares, balance, threshold=1 - (1 - settings.threshold) * trust)
        grounded = guess.confident & self.prototypes.seen[guess.labels]
        terms = {
            "class_consistency": class_consistency(logits, guess),
            "concept_consistency": concept_consistency(concept_logits, concepts, guess.confident),
            "grounding": concept_consistency(concept_logits, self.prototypes.means[guess.labels], grounded),
        }
        domains = torch.arange(2 * rows, device=logits.device) >= rows
        predicted = at_least_float32(torch.cat([on_source, on_target])).softmax(1)
        self.class_shares.add(torch.cat([predicted, predicted.amax(1, keepdim=True)], 1), domains)
        self.prototypes.add(concepts, guess.labels, counted=guess.confident)
        return terms, guess.confident.float().mean()

    def _weights(self, trust: float | Tensor) -> dict[str, float | Tensor]:
        settings = self.settings
        return {
            "concept": settings.lambda_c,
            "swap": settings.lambda_swap,
            "contrast": settings.lambda_contrast,
            "class_consistency": settings.lambda_class * trust,
            "concept_consistency": settings.lambda_concepts * trust,
            "grounding": settings.lambda_grounding * trust,
        }
