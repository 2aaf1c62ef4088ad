"""Paper 1's model: each concept mixes a positive and a negative embedding by its own probability."""

import math
from collections.abc import Collection

import torch
from torch import Tensor, nn

from concept_kernels import concept_mix
from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction, discovered_names, replace_where
from trainer.models.spec import ModelSpec

SIZES, WIDTH = ("discovered",), "embedding_size"
"""What methods call the settings that shape this model: those that may be left open, and its embeddings' width."""


def sizes_in(weights: dict[str, Tensor], spec: ModelSpec) -> dict[str, int]:
    """The `SIZES` of a stored model, which may have lost concepts since it was built. Nothing for other models."""
    scorers = weights.get("mixer.bias")
    return {} if scorers is None else {"discovered": max(0, len(scorers) - spec.concepts)}  # a scorer may be shared


class ConceptMixer(nn.Module):
    """The K scorers and the mixture of equation 2, as one fused op."""

    def __init__(self, concepts: int, embedding_size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(2 * embedding_size)  # as K separate nn.Linear layers would start
        self.weight = nn.Parameter(torch.empty(concepts, 2 * embedding_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(concepts).uniform_(-bound, bound))

    def forward(self, embeddings: Tensor, override: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        return concept_mix(embeddings, self.weight, self.bias, override, mask)


class SharedMixer(ConceptMixer):
    """One scorer for all concepts."""

    def __init__(self, embedding_size: int) -> None:
        super().__init__(1, embedding_size)

    def forward(self, embeddings: Tensor, override: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        concepts = embeddings.shape[1]
        return concept_mix(embeddings, self.weight.repeat(concepts, 1), self.bias.repeat(concepts), override, mask)


class ConceptEmbeddingModel(Classifier):
    class_reads_concepts = True

    def __init__(self, spec: ModelSpec, embedding_size: int, discovered: int = 0) -> None:
        super().__init__()
        self.concept_names = spec.concept_names + discovered_names(discovered, taken=spec.concept_names)
        self.labelled_concepts = spec.concepts
        concepts = len(self.concept_names)
        self.width = concepts * embedding_size
        self.backbone = build_backbone(spec)
        # The K embedding layers side by side are one matrix product.
        self.embed = nn.Linear(self.backbone.width, 2 * self.width)
        self.mixer = ConceptMixer(concepts, embedding_size)
        self.head = nn.Linear(self.width, spec.classes)

    def encode(self, images: Tensor) -> Tensor:
        return self.embeddings(self.backbone(images))

    def embeddings(self, features: Tensor) -> Tensor:
        """[B, K, 2m]: each concept's positive embedding, then its negative one."""
        return self.embed(features).unflatten(1, (len(self.concept_names), -1))

    def mix(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The concept embedding v [B, K * m] and the concept logits [B, K]."""
        mixed, logits = self.mixer(code, override, mask)
        return mixed.flatten(1), logits

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        mixed, logits = self.mix(code, override, mask)
        return Prediction(self.head(mixed), replace_where(logits.float().sigmoid(), override, mask), mixed)

    def logit_layers(self) -> list[nn.Linear]:
        return [self.head]

    @torch.no_grad()
    def start_from_groups(self, groups: Tensor, first: int) -> None:
        """Makes the concepts from `first` on speak for their members in `groups` [classes, N], where that is not -1.

        Classes may differ in one such concept alone, and a short run would not grow the weights that this takes.
        """
        count = len(self.concept_names)
        for k, members in enumerate(groups.T.to(self.head.weight), first):
            if members.min() >= 0:
                self.embed.bias.view(count, 2, -1)[k, :, 0] = members.new_tensor([4, -4])
                self.mixer.weight.view(count, 2, -1)[k, :, 0] = 0
                self.mixer.bias[k] = members.mean().logit()
                self.head.weight.view(len(members), count, -1)[:, k, 0] = members - 0.5

    def drop_concepts(self, names: Collection[str]) -> None:
        """Cuts these discovered concepts out of every layer. The others keep their names."""
        if not names:
            return
        count, kept = len(self.concept_names), [k for k, name in enumerate(self.concept_names) if name not in names]

        def cut(parameter: Tensor, dim: int) -> nn.Parameter:
            by_concept = parameter.detach().movedim(dim, 0).unflatten(0, (count, -1))
            return nn.Parameter(by_concept[kept].flatten(0, 1).movedim(0, dim).contiguous(), parameter.requires_grad)

        for layer in (self.embed, self.mixer):
            layer.weight, layer.bias = cut(layer.weight, 0), cut(layer.bias, 0)
        self.head.weight = cut(self.head.weight, 1)
        self.width = self.head.in_features = self.head.weight.shape[1]
        self.embed.out_features = 2 * self.width
        self.dropped_concepts += tuple(name for name in self.concept_names if name in names)
        self.concept_names = tuple(self.concept_names[k] for k in kept)

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        products = self.mix(code)[0][0] * self.head.weight[label]
        return products.view(len(self.concept_names), -1).sum(1), self.head.bias[label]
