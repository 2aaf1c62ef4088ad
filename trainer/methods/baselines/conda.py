"""CONDA: a post-hoc concept bottleneck whose concepts and head then adapt to pseudo-labelled target batches."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.covariance import ledoit_wolf
from torch import Tensor, nn

from trainer.collectives import gather_rows
from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Given, Losses, Method, Need, Step, StreamName, Update
from trainer.models.bottlenecks import PostHocBottleneck
from trainer.models.clip import ZeroShotHead
from trainer.models.spec import ModelSpec
from trainer.objectives.post_hoc import Planes, elastic_net
from trainer.objectives.supervised import at_least_float32, class_loss, labels_of

_STRONGEST, _IMAGES_PER_CLASS = 10, 100


class Settings(Section):
    examples: PositiveInt = 50
    """Source images with each concept, and as many without, that its SVM is fitted to."""
    svm_c: PositiveFloat = 0.1
    """The SVMs' C."""
    concept_prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "a photo of {}": each concept's vector is this text's, not an SVM's."""
    sparsity: NonNegativeFloat = 2e-3
    """Weight of the head's elastic net on the source."""
    source_share: Share = 0.8
    """Share of the steps that train the head and the probe on the source; the rest adapt."""
    stage_updates: PositiveInt = 20
    """Updates in each of the three stages, for every target batch."""
    residual_concepts: PositiveInt = 5
    """How many concepts the third stage adds."""
    prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "an image of {}": zero-shot labels replace the probe's where surer."""
    stored_features: bool = False
    """Read the evaluation view's features from the store, in place of running the backbone on training views."""


def mahalanobis_loss(scores: Tensor, labels: Tensor, means: Tensor, precisions: Tensor) -> Tensor:
    """Draws each row towards its class's source scores, and away from the other classes'."""
    offsets = scores - means[:, None]
    distances = ((offsets @ precisions) * offsets).sum(2).T
    own = distances.gather(1, labels[:, None])[:, 0]
    others = (distances.sum(1) - own) / (len(means) - 1)
    return (3 * own.clamp(min=1e-6).log() - others.clamp(min=1e-6).log()).mean()


class Conda(Method):
    needs_concept_labels = True
    auto_backbones = ("resnet18.tv_in1k",) * 2
    model: PostHocBottleneck
    source_planes: Tensor
    means: Tensor
    precisions: Tensor

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.uses_stored_features = settings.stored_features
        self.planes = Planes(self.model, spec, settings)
        self.probe = nn.Linear(self.model.backbone.width, spec.classes)
        self.zero_shot = None
        if settings.prompt:
            self.zero_shot = ZeroShotHead(self.model.backbone)
            self.zero_shot.read_prompts(spec, settings.prompt)
        self.register_buffer("source_planes", torch.zeros_like(self.model.planes.weight))
        self.register_buffer("means", torch.zeros(spec.classes, spec.concepts))
        self.register_buffer("precisions", torch.eye(spec.concepts).repeat(spec.classes, 1, 1))

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> PostHocBottleneck:
        return PostHocBottleneck(spec, settings.residual_concepts, from_text=bool(settings.concept_prompt))

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(), "target": Need()}

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        return 0 if self.uses_stored_features else batch_sizes["source"]

    def prepare(self, given: Given) -> dict[str, Any]:
        source = given.images["source"]
        self.planes.read_labels(source.concepts, given.seed)
        order = np.argsort(source.content_ids, kind="stable")  # so that no source domain comes first
        self.classmates = [order[source.labels[order] == label][:_IMAGES_PER_CLASS] for label in range(len(self.means))]
        return {}

    def before_step(self, step: Step) -> None:
        if step.index:
            return
        self.planes.fit(self.model, step.sweep)
        self.source_planes.copy_(self.model.planes.weight)
        scores = step.sweep("source", self.model.encode, np.concatenate(self.classmates), "train")[
            :, : self.spec.concepts
        ]
        for label, rows in enumerate(scores.cpu().double().split([len(rows) for rows in self.classmates])):
            if len(rows):
                self.means[label] = rows.mean(0)
            if len(rows) > 2:  # shrunk, since a class may have fewer images than there are concepts
                self.precisions[label] = torch.linalg.pinv(torch.from_numpy(ledoit_wolf(rows.numpy())[0]))

    def updates(self, step: Step) -> list[Update]:
        model = self.model
        if step.progress < self.settings.source_share:
            return [Update(self, [*model.head.parameters(), *self.probe.parameters()])]
        assert model.residual_planes is not None and model.residual_head is not None
        seen: dict[int, tuple[Tensor, Tensor]] = {}

        def on_target(stage: Callable[[Tensor, Tensor], Losses], batches: Batches, step: Step) -> Losses:
            if id(batches) not in seen:
                seen[id(batches)] = self.features_and_pseudo_labels(batches["target"].views["train"])
            with torch.autocast(self.means.device.type, enabled=False):
                return stage(*seen[id(batches)])

        stages: dict[Callable[[Tensor, Tensor], Losses], list[Any]] = {
            self.align_scores: [model.planes.weight],
            self.adapt_head: list(model.head.parameters()),
            self.add_concepts: [model.residual_planes.weight, model.residual_head.weight],
        }
        repeats = range(self.settings.stage_updates)
        return [
            Update(functools.partial(on_target, stage), trains) for stage, trains in stages.items() for _ in repeats
        ]

    def forward(self, batches: Batches, step: Step) -> Losses:
        features, labels = self.model.backbone(batches["source"].views["train"]), labels_of(batches["source"])
        terms = {
            "class": class_loss(self.model.decide(self.model.scores(features)).logits, labels),
            "sparsity": elastic_net(self.model.head.weight),
            "probe": class_loss(self.probe(features), labels),
        }
        return Losses(terms, {"sparsity": self.settings.sparsity})

    @torch.no_grad()
    def features_and_pseudo_labels(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.model.backbone(images)
        heads = (self.probe,) if self.zero_shot is None else (self.probe, self.zero_shot)
        surest = torch.stack([at_least_float32(head(features)).softmax(1) for head in heads]).amax(0)
        return at_least_float32(features), surest.argmax(1)

    def align_scores(self, features: Tensor, labels: Tensor) -> Losses:
        scores = self.model.scores(features)[:, : self.spec.concepts]
        terms = {
            "mahalanobis": mahalanobis_loss(scores, labels, self.means, self.precisions),
            "drift": (self.model.planes.weight - self.source_planes).norm(),
        }
        return Losses(terms, {"drift": 0.1})

    def adapt_head(self, features: Tensor, labels: Tensor) -> Losses:
        head, scores = self.model.head, self.model.scores(features)[:, : self.spec.concepts]
        terms = {"head": class_loss(head(scores), labels), "head_sparsity": elastic_net(head.weight)}
        return Losses(terms, {"head_sparsity": 1 / head.weight.numel()})

    def add_concepts(self, features: Tensor, labels: Tensor) -> Losses:
        assert self.model.residual_planes is not None
        scores = self.model.scores(features)
        residual = gather_rows(scores[:, self.spec.concepts :])
        new, old = (F.normalize(planes.weight, dim=1) for planes in (self.model.residual_planes, self.model.planes))
        terms = {
            "residual_class": class_loss(self.model.decide(scores).logits, labels),
            "coherence": -residual.topk(min(_STRONGEST, len(residual)), dim=0).values.mean(),
            "similarity": (new @ new.T).triu(1).sum() / max(1, len(new) * (len(new) - 1) // 2) + (new @ old.T).mean(),
        }
        return Losses(terms, {"coherence": 0.1})
