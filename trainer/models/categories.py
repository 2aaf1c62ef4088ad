"""Makes the concepts that are values of one column, such as a size that is big or small, exclude each other."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.models.bottlenecks import ConceptBottleneck
from trainer.models.classifier import Classifier, Prediction
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.parts import PartModel

_NEAR_ONE, _NEAR_ZERO = 1e-7, 1e-30


class OneValueAColumn(Classifier):
    """Each value gets its probability given that exactly one holds, so that a column's add up to 1.

    Values that are set keep what they are given, and the column's others share the rest.
    """

    rivals: Tensor
    """[K, K]: 1 where two concepts are of one column."""

    def __init__(self, inner: Classifier, columns: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.inner, self.concept_names, self.dropped_concepts = inner, inner.concept_names, inner.dropped_concepts
        self.labelled_concepts, self.class_reads_concepts = inner.labelled_concepts, inner.class_reads_concepts
        # Other heads read something behind the probabilities, such as distances, which only a correction replaces.
        self._reads_probabilities = isinstance(inner, ConceptEmbeddingModel | ConceptBottleneck | PartModel)
        rivals = torch.zeros(len(self.concept_names), len(self.concept_names))
        for members in map(torch.tensor, columns):
            rivals[members[:, None], members] = 1
        self.register_buffer("rivals", rivals.to(next(inner.parameters()).device), persistent=False)
        self.train(inner.training)

    def encode(self, images: Tensor) -> Tensor:
        return self.inner.encode(images)

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        own = self.inner.decide(code).concepts.float()
        if override is None or mask is None:
            override, mask = torch.zeros_like(own), torch.zeros_like(own, dtype=torch.bool)
        given, is_value = override * mask, self.rivals.diagonal() > 0
        taken = self._over_column(given)
        odds = (own / (1 - own + _NEAR_ONE) + _NEAR_ZERO) * ~mask
        shared = odds / self._over_column(odds).clamp(min=_NEAR_ZERO) * (1 - taken).clamp(min=0)
        values = torch.where(mask, given / taken.clamp(min=1), torch.where(is_value, shared, own))
        replaced = is_value if self._reads_probabilities else self._over_column(mask.float()) > 0
        return self.inner.decide(code, values, mask | replaced)._replace(concepts=values)

    def _over_column(self, values: Tensor) -> Tensor:
        return values @ self.rivals

    def logit_layers(self) -> list[nn.Linear]:
        return self.inner.logit_layers()

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor | None]:
        if not self._reads_probabilities:
            return self.inner.contributions(code, label)
        if isinstance(self.inner, PartModel):
            return self.inner.contributions(self.decide(code).concepts.logit(), label)
        (head,) = self.logit_layers()
        products = self.decide(code).features[0] * head.weight[label]
        return products.view(len(self.concept_names), -1).sum(1), head.bias[label]


def with_one_value_a_column(model: Classifier, columns: Sequence[Sequence[int]]) -> Classifier:
    """`columns` holds the places of each one's values among the labelled concepts."""
    if not columns or not model.labelled_concepts or not model.concepts_are_probabilities:
        return model
    return model if isinstance(model, OneValueAColumn) else OneValueAColumn(model, columns)
