"""SRDC: clusters the target, in the classifier's output and around learned centres, held in shape by the source."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.collectives import sum_over_ranks
from trainer.config import PositiveInt, Section, Share
from trainer.methods.base import Batches, Given, Losses, Method, Need, Step, StreamName
from trainer.models.backbones import build_backbone
from trainer.models.classifier import BlackBox
from trainer.models.heads import normalised_layer
from trainer.models.spec import ModelSpec
from trainer.objectives.alignment import rising
from trainer.objectives.supervised import accuracy, at_least_float32, class_loss, labels_of

_K_MEANS_ROUNDS = 5


class Settings(Section):
    width: PositiveInt = 512
    """Width of the bottleneck."""
    epochs: PositiveInt = 20
    """How many times in a run both domains are embedded and the target is clustered."""
    beta: Share = 1.0
    """After the first epoch, the share of the auxiliary distribution in the target's labels; the rest is k-means'."""
    source_sample: PositiveInt = 20_000
    """The source's class means come from at most this many images."""


def class_means(features: Tensor, labels: Tensor, otherwise: Tensor) -> Tensor:
    members = F.one_hot(labels, len(otherwise)).to(features.dtype).T
    counts = members.sum(1, keepdim=True)
    return torch.where(counts > 0, members @ features / counts.clamp(min=1), otherwise)


def auxiliary_distribution(probabilities: Tensor) -> Tensor:
    """Favours the classes that the global batch uses little."""
    return F.normalize(probabilities * (sum_over_ranks(probabilities.sum(0)) + 1e-12).rsqrt(), p=1, dim=1)


class Srdc(Method):
    no_zero = "resets its class centres in every epoch, and DeepSpeed keeps a copy of them of its own"
    model: BlackBox
    clusters: Tensor
    source_labels: Tensor

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.widths = [self.model.first_backbone().width, settings.width]
        self.centres = nn.ParameterList(torch.zeros(spec.classes, width) for width in self.widths)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> BlackBox:
        backbone, width = build_backbone(spec), settings.width
        return BlackBox(backbone, normalised_layer(backbone.width, width), nn.Linear(width, spec.classes))

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "target": Need()}

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        return {self.centres: 0.1}

    def prepare(self, given: Given) -> dict[str, Any]:
        source = given.images["source"]
        self.sample = np.sort(np.argsort(source.content_ids, kind="stable")[: self.settings.source_sample])
        device, labels = self.centres[0].device, source.labels[self.sample]
        self.register_buffer("source_labels", torch.tensor(labels, device=device).long(), persistent=False)
        self.register_buffer("clusters", torch.zeros(len(given.images["target"]), dtype=torch.long, device=device))
        return {}

    def _embed(self, images: Tensor) -> list[Tensor]:
        """Both feature spaces, then the logits."""
        pooled = self.model.backbone(images)
        bottleneck = self.model.neck(pooled)
        return [at_least_float32(values) for values in (pooled, bottleneck, self.model.head(bottleneck))]

    def before_step(self, step: Step) -> None:
        if not step.begins_epoch(self.settings.epochs):
            return
        source, target = (
            step.sweep(name, lambda images: torch.cat(self._embed(images), 1), rows)
            for name, rows in (("source", self.sample), ("target", None))
        )
        sizes = [*self.widths, self.spec.classes]
        with torch.autocast(source.device.type, enabled=False):
            self.cluster(source.split(sizes, 1), target.split(sizes, 1), first=step.index == 0)

    def cluster(self, source: tuple[Tensor, ...], target: tuple[Tensor, ...], first: bool) -> None:
        """k-means runs in each space, and the bottleneck's gives the labels."""
        for centres, ours, theirs in zip(self.centres, source[:2], target[:2], strict=True):
            source_means = class_means(ours, self.source_labels, centres)
            means = source_means if first else class_means(theirs, target[2].argmax(1), source_means)
            for _ in range(_K_MEANS_ROUNDS):
                self.clusters.copy_(torch.cdist(theirs, means).argmin(1))
                means = class_means(theirs, self.clusters, means)
            centres.copy_((source_means + means) / 2)

    def _logits(self, images: Tensor) -> list[Tensor]:
        """The classifier's, then the nearness to the centres in each space."""
        *spaces, logits = self._embed(images)
        pairs = zip(spaces, self.centres, strict=True)
        return [logits, *(1 / (1 + (features[:, None] - centres).square().sum(2)) for features, centres in pairs)]

    def forward(self, batches: Batches, step: Step) -> Losses:
        labels, epoch = labels_of(batches["source"]), step.epoch(self.settings.epochs)
        source, target = (self._logits(batches[name].views["train"]) for name in ("source", "target"))
        clusters = F.one_hot(self.clusters[batches["target"].index], self.spec.classes)
        beta = self.settings.beta if epoch else 0

        def clustering(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, (1 - beta) * clusters + beta * auxiliary_distribution(logits.softmax(1)))

        terms = {
            "class": class_loss(source[0], labels),
            "source_centres": class_loss(source[1], labels) + class_loss(source[2], labels),
            "clustering": torch.stack([clustering(logits) for logits in target]).sum(),
        }
        weights = dict.fromkeys(("source_centres", "clustering"), rising(epoch / self.settings.epochs))
        return Losses(terms, weights, {"source_accuracy": accuracy(source[0], labels)})
