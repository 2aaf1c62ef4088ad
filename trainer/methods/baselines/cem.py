"""A concept embedding model, with or without RandInt, trained on the source alone."""

import torch.nn.functional as F
from torch import Tensor

from trainer.collectives import gather_rows
from trainer.config import NonNegativeFloat, PositiveInt, Section, Share
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.concept_embedding import ConceptEmbeddingModel, SharedMixer
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, class_loss, concept_loss, concepts_of, labels_of


class Settings(Section):
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
    randint: Share = 0.25
    """Probability that a concept is replaced by its label throughout a batch; 0 is CEM without RandInt."""


class CemModel(ConceptEmbeddingModel):
    """Unlike paper 1's, its embeddings pass a LeakyReLU and all concepts share one scorer."""

    def __init__(self, spec: ModelSpec, embedding_size: int) -> None:
        super().__init__(spec, embedding_size)
        self.mixer = SharedMixer(embedding_size)

    def embeddings(self, features: Tensor) -> Tensor:
        return F.leaky_relu(super().embeddings(features))


class Cem(Method):
    needs_concept_labels = True
    model: CemModel

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> CemModel:
        return CemModel(spec, settings.embedding_size)

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(random_draws=self.spec.concepts)}

    def forward(self, batches: Batches, step: Step) -> Losses:
        source = batches["source"]
        concepts, labels = concepts_of(source), labels_of(source)
        replaced = (gather_rows(source.random[:1])[0] < self.settings.randint) & (concepts >= 0)
        code = self.model.encode(source.views["train"])
        embedding, concept_logits = self.model.mix(code, concepts.clamp(min=0), replaced)
        logits = self.model.head(embedding)
        terms = {"class": class_loss(logits, labels), "concept": concept_loss(concept_logits, concepts)}
        return Losses(terms, {"concept": self.settings.lambda_c}, {"source_accuracy": accuracy(logits, labels)})
