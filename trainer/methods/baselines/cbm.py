"""A concept bottleneck model, trained jointly on the source alone."""

from torch import nn

from trainer.config import NonNegativeFloat, Section
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.bottlenecks import ConceptBottleneck
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, class_loss, concept_loss, concepts_of, labels_of


class Settings(Section):
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""


class Cbm(Method):
    needs_concept_labels = True
    model: ConceptBottleneck

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptBottleneck:
        return ConceptBottleneck(spec)

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need()}

    def learning_rate_scales(self) -> dict[nn.Module, float]:
        # Its few inputs lie in 0..1, so at the common rate it needs thousands of steps to reach confident logits.
        return {self.model.head: 10}

    def forward(self, batches: Batches, step: Step) -> Losses:
        source = batches["source"]
        concept_logits = self.model.encode(source.views["train"])
        logits, labels = self.model.decide(concept_logits).logits, labels_of(source)
        terms = {"class": class_loss(logits, labels), "concept": concept_loss(concept_logits, concepts_of(source))}
        return Losses(terms, {"concept": self.settings.lambda_c}, {"source_accuracy": accuracy(logits, labels)})
