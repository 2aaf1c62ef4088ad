"""SENN's family: the logits are the concepts, weighed by relevances that depend on the image."""

import torch
from torch import Tensor, nn

from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction, discovered_names, replace_where
from trainer.models.spec import ModelSpec


class RelevanceModel(Classifier):
    """`encode` gives [B, K, 1 + classes]: each concept, then its relevance to every class."""

    concepts_are_probabilities = False
    class_reads_concepts = True

    @staticmethod
    def join(concepts: Tensor, relevance: Tensor) -> Tensor:
        return torch.cat([concepts[..., None], relevance], 2)

    @staticmethod
    def classify(concepts: Tensor, relevance: Tensor) -> Tensor:
        return (concepts[..., None] * relevance).sum(1)

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        concepts = replace_where(code[..., 0], override, mask)
        return Prediction(self.classify(concepts, code[..., 1:]), concepts, concepts)

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        return code[0, :, 0] * code[0, :, 1 + label], code.new_zeros(())


class SennModel(RelevanceModel):
    """Concepts and relevances each have a backbone. With `variational`, the concepts' log-variances follow them."""

    def __init__(self, spec: ModelSpec, concepts: int, variational: bool = False) -> None:
        super().__init__()
        self.concept_names = discovered_names(concepts)
        first, second = build_backbone(spec), build_backbone(spec)
        self.concept_network = nn.Sequential(first, nn.Linear(first.width, concepts * (1 + variational)))
        self.relevance_network = nn.Sequential(
            second,
            nn.Linear(second.width, concepts * spec.classes),
            nn.Tanh(),
            nn.Unflatten(1, (concepts, spec.classes)),
        )

    def encode(self, images: Tensor) -> Tensor:
        return self.join(self.concept_network(images)[:, : len(self.concept_names)], self.relevance_network(images))
