"""A post-hoc concept bottleneck: an SVM or a text for each concept on a frozen backbone, then a sparse linear head."""

from collections.abc import Mapping
from typing import Any

from data_shards import ImageSet, View
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.methods.settings.pcbm import Settings
from trainer.models.bottlenecks import PostHocBottleneck
from trainer.models.spec import ModelSpec
from trainer.objectives.post_hoc import NO_ZERO, Planes, elastic_net
from trainer.objectives.supervised import accuracy, class_loss, labels_of


class Pcbm(Method):
    needs_concept_labels = True
    auto_backbones = ("resnet18.tv_in1k",) * 2
    no_zero = NO_ZERO
    model: PostHocBottleneck

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.uses_stored_features = settings.stored_features
        self.planes = Planes(self.model, spec, settings)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> PostHocBottleneck:
        model = PostHocBottleneck(spec, from_text=bool(settings.concept_prompt))
        model.planes.requires_grad_(False)
        return model

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need()}

    def setup(self, images: Mapping[str, ImageSet], view: View, seed: int) -> dict[str, Any]:
        self.planes.read_labels(images["source"].concepts, seed)
        return {}

    def before_step(self, step: Step) -> None:
        if step.index == 0:
            self.planes.fit(self.model, step.sweep)

    def forward(self, batches: Batches, step: Step) -> Losses:
        logits, labels = self.model(batches["source"].views["train"]).logits, labels_of(batches["source"])
        terms = {"class": class_loss(logits, labels), "sparsity": elastic_net(self.model.head.weight)}
        return Losses(terms, {"sparsity": self.settings.sparsity}, {"source_accuracy": accuracy(logits, labels)})
