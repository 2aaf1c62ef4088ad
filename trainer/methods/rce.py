"""Self-explaining concepts without concept labels: RCE + PCG + CCL (paper 2)."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Given, Losses, Method, Need, Step, StreamName
from trainer.models.batch_norm import keeping_statistics
from trainer.models.decoder import Decoder
from trainer.models.self_explaining import RepresentativeConceptModel
from trainer.models.spec import ModelSpec
from trainer.objectives.contrast import contrastive_loss, fidelity_loss
from trainer.objectives.prototypes import AnchorBank, prototype_distance
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, labels_of


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    concept_dimension: PositiveInt = 1
    """Numbers per concept."""
    head_width: PositiveInt = 512
    """Hidden width of the aggregator A and the selection network T."""
    shared_backbone: bool = False
    """One backbone for the concept and relevance networks: cheaper, but not the paper's model."""
    omega_1: NonNegativeFloat = 0.8
    """Weight of A in the logits."""
    omega_2: NonNegativeFloat = 0.2
    """Weight of T in the logits."""
    sparsity: NonNegativeFloat = 1e-5
    """Weight of the concepts' L1 norm."""
    pcg: bool = True
    """Prototype grounding and the fidelity loss."""
    ccl: bool = True
    """Contrastive concept learning on two strong views."""
    separate_passes: bool = False
    """Each strong view takes a pass of its own, so CCL does not change the classifier's batch norm statistics."""
    beta: NonNegativeFloat = 0.5
    """Weight of PCG and CCL together."""
    lambda_grounding: NonNegativeFloat = 0.1
    """Weight of grounding, within beta."""
    lambda_fidelity: NonNegativeFloat = 0.1
    """Weight of fidelity, within beta."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    source_anchors: PositiveInt = 5
    """Source images per class in the prototype bank."""
    target_anchors: PositiveInt = 1
    """Labelled target images per class in the prototype bank."""
    mu: Share = 5 / 6
    """The source's share of a prototype."""
    bank: Literal["exact", "rolling", "literal"] = "exact"
    """Which prototypes a step refreshes: the batch's classes (the paper's result), a share in turn, or all."""
    rolling_share: Share = 0.05
    """Share of the classes that the rolling bank refreshes in a step; at least one."""


class Rce(Method):
    static_step = True
    needs_pixels = "rebuilds them"
    model: RepresentativeConceptModel
    settings: Settings

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.decoder = Decoder(self.model.width, spec.image_size)
        self.bank = AnchorBank(spec.classes, self.model.width) if settings.pcg else None
        # Without PCG, the same anchors serve only to measure the distance from their prototypes.
        self.yardstick = None if settings.pcg else AnchorBank(spec.classes, self.model.width, stored=False)
        self.compares_rows = settings.ccl or settings.pcg
        self.views = ("train", "strong", "strong2") if settings.ccl else ("train",)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> RepresentativeConceptModel:
        return RepresentativeConceptModel(
            spec,
            settings.concepts or spec.classes,
            settings.concept_dimension,
            settings.head_width,
            (settings.omega_1, settings.omega_2),
            settings.shared_backbone,
        )

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(self.views), "labelled": Need(self.views, optional=True)}

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        return {} if self.decoder.is_small else {self.decoder: 0.1}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        """H's pass counts and the bank's does not, so that a cheaper bank never lowers the figure."""
        return sum(batch_sizes.values()) * (len(self.views) + (not self.settings.shared_backbone))

    def prepare(self, given: Given) -> dict[str, Any]:
        self.domains = list(given.images)
        settings = self.settings
        domains = {"source": (given.images["source"], settings.source_anchors, settings.mu)}
        if "labelled" in given.images:
            domains["target"] = (given.images["labelled"], settings.target_anchors, 1 - settings.mu)
        short = self._anchors().choose_anchors(domains, given.view, given.seed, warn=settings.pcg)
        return {"classes_short_of_anchors": short} if settings.pcg else {}

    def _anchors(self) -> AnchorBank:
        anchors = self.yardstick if self.bank is None else self.bank
        assert anchors is not None
        return anchors

    def schedule(self, step: Step) -> dict[str, Any]:
        # Refreshing before step t equals the paper's refresh after step t - 1; the first step has no prototypes.
        return {} if self.bank is None or step.index == 0 else self.bank.plan(self._classes_to_refresh(step))

    def before_step(self, step: Step) -> None:
        if self.bank is not None:
            self.bank.follow(self.model.concept_network, self.scheduled(step))

    def _classes_to_refresh(self, step: Step) -> np.ndarray:
        classes = self.spec.classes
        if self.settings.bank == "exact":
            return np.unique(np.concatenate([step.global_labels(domain) for domain in self.domains]))
        if self.settings.bank == "rolling" and step.index > 1:
            count = max(1, math.floor(self.settings.rolling_share * classes))
            return (step.index * count + np.arange(count)) % classes
        return np.arange(classes)

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, domains = self.settings, len(batches)
        labels = torch.cat([labels_of(batch) for batch in batches.values()])
        rows = len(labels)
        views = self.views[:1] if settings.separate_passes else self.views
        images = torch.cat([batch.views[view] for view in views for batch in batches.values()])
        every_view, relevance = self.model.concepts_and_relevance(images, classified=rows)
        concepts = at_least_float32(every_view[:rows])
        logits = self.model.classify(concepts, relevance)
        terms = {
            "class": class_loss(logits, labels),
            "reconstruction": F.mse_loss(at_least_float32(self.decoder(concepts)), at_least_float32(images[:rows])),
            "sparsity": concepts.abs().sum(1).mean(),
        }
        if settings.ccl:
            strong = self._strong_concepts(batches) if settings.separate_passes else every_view[rows:]
            first, second = strong.unflatten(0, (2, domains, -1))
            terms["contrast"] = contrastive_loss(first, second, settings.temperature)
        if self.bank is not None:
            grounding = F.mse_loss(concepts, self.bank.prototypes[labels])
            terms["grounding"] = grounding if step.index > 0 else grounding * 0
            by_domain = concepts.unflatten(0, (domains, -1)), labels.view(domains, -1)
            terms["fidelity"] = fidelity_loss(*by_domain, self.spec.classes)
        weights = {
            "sparsity": settings.sparsity,
            "contrast": settings.beta,
            "grounding": settings.beta * settings.lambda_grounding,
            "fidelity": settings.beta * settings.lambda_fidelity,
        }
        return Losses(terms, weights, {"labelled_accuracy": accuracy(logits, labels)})

    def _strong_concepts(self, batches: Batches) -> Tensor:
        network = self.model.concept_network
        with keeping_statistics(network):
            views = (torch.cat([batch.views[view] for batch in batches.values()]) for view in self.views[1:])
            return torch.cat([network(images) for images in views])

    def own_scores(self, concepts: Tensor, labels: Tensor) -> dict[str, float]:
        prototypes = self._anchors().fresh(self.model.concept_network).unflatten(1, (concepts.shape[1], -1)).mean(2)
        return {"prototype_distance": prototype_distance(concepts, prototypes.cpu()[labels])}
