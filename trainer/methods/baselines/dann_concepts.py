"""Paper 1's naive combination: DANN with a concept head at its side, which the class does not read."""

from typing import Any

from torch import Tensor, nn

from trainer.config import NonNegativeFloat
from trainer.methods.base import Batches, Losses, Step
from trainer.methods.baselines import dann
from trainer.methods.baselines.dann import Dann
from trainer.models.classifier import BlackBox, Prediction, replace_where
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import concept_loss, concepts_of


class Settings(dann.Settings):
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""


class SideConcepts(BlackBox):
    def __init__(self, plain: BlackBox, width: int, spec: ModelSpec) -> None:
        super().__init__(plain.backbone, plain.neck, plain.head)
        self.concept_names, self.labelled_concepts = spec.concept_names, spec.concepts
        self.side = nn.Linear(width, spec.concepts)

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        return Prediction(self.head(code), replace_where(self.side(code).sigmoid(), override, mask), code)


class DannConcepts(Dann):
    needs_concept_labels = True
    model: SideConcepts

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Any) -> SideConcepts:
        return SideConcepts(super().build_model(spec, settings), settings.width, spec)

    def losses(self, features: Tensor, batches: Batches, step: Step) -> Losses:
        plain, concepts = super().losses(features, batches, step), concepts_of(batches["source"])
        terms = plain.terms | {"concept": concept_loss(self.model.side(features[: len(concepts)]), concepts)}
        return Losses(terms, {"concept": self.settings.lambda_c}, plain.statistics)
