"""A post-hoc concept bottleneck: an SVM or a text for each concept on a frozen backbone, then a sparse linear head."""

from typing import Any

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section
from trainer.methods.base import Batches, Given, Losses, Method, Need, Step, StreamName
from trainer.models.bottlenecks import PostHocBottleneck
from trainer.models.spec import ModelSpec
from trainer.objectives.post_hoc import NO_ZERO, Planes, elastic_net
from trainer.objectives.supervised import accuracy, class_loss, labels_of


class Settings(Section):
    examples: PositiveInt = 50
    """Source images with each concept, and as many without, that its SVM is fitted to."""
    svm_c: PositiveFloat = 0.1
    """The SVMs' C."""
    concept_prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "a photo of {}": each concept's vector is this text's, not an SVM's."""
    sparsity: NonNegativeFloat = 1e-5
    """Weight of the head's elastic net."""
    stored_features: bool = False
    """Read the evaluation view's features from the store, in place of running the backbone on training views."""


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

    def prepare(self, given: Given) -> dict[str, Any]:
        self.planes.read_labels(given.images["source"].concepts, given.seed)
        return {}

    def before_step(self, step: Step) -> None:
        if step.index == 0:
            self.planes.fit(self.model, step.sweep)

    def forward(self, batches: Batches, step: Step) -> Losses:
        logits, labels = self.model(batches["source"].views["train"]).logits, labels_of(batches["source"])
        terms = {"class": class_loss(logits, labels), "sparsity": elastic_net(self.model.head.weight)}
        return Losses(terms, {"sparsity": self.settings.sparsity}, {"source_accuracy": accuracy(logits, labels)})
