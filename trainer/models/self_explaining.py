"""Paper 2's model (equation 1): logits = w1 * A(F(x) * H(x)) + w2 * T(F(x))."""

import torch
from torch import Tensor, nn

from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction, discovered_names, replace_where
from trainer.models.heads import cosine_neck, perceptron
from trainer.models.spec import ModelSpec


class RepresentativeConceptModel(Classifier):
    concepts_are_probabilities = False
    class_reads_concepts = True

    def __init__(
        self,
        spec: ModelSpec,
        concepts: int,
        dimension: int,
        width: int,
        mix: tuple[float, float],
        shared_backbone: bool,
    ) -> None:
        super().__init__()
        self.concept_names, self.dimension, self.mix = discovered_names(concepts), dimension, mix
        self.width = concepts * dimension
        backbone = build_backbone(spec)
        # Grounding chases prototypes that move with F, and the fidelity loss rewards an offset that all images share.
        # Unless the concepts are standardised, that offset can grow without bound.
        standardised = nn.Sequential(
            nn.Linear(backbone.width, self.width, bias=False), nn.BatchNorm1d(self.width, affine=False)
        )
        self.concept_network = nn.Sequential(backbone, standardised)  # F
        self.relevance_backbone = None if shared_backbone else build_backbone(spec)  # H, with the next
        self.relevance_head = nn.Linear(backbone.width, self.width)
        self.aggregator = nn.Sequential(cosine_neck(self.width, width), nn.Linear(width, spec.classes, bias=False))  # A
        self.selector = perceptron(self.width, width, width, spec.classes)  # T

    def concepts_and_relevance(self, images: Tensor, classified: int) -> tuple[Tensor, Tensor]:
        """F of all the images and H of the first `classified`, each [rows, K * d]."""
        backbone, head = self.concept_network
        features = backbone(images)
        if self.relevance_backbone is None:
            return head(features), self.relevance_head(features[:classified])
        return head(features), self.relevance_head(self.relevance_backbone(images[:classified]))

    def classify(self, concepts: Tensor, relevance: Tensor) -> Tensor:
        return self.mix[0] * self.aggregator(concepts * relevance) + self.mix[1] * self.selector(concepts)

    def logit_layers(self) -> list[nn.Linear]:
        return [layer for layer in (self.aggregator[-1], self.selector[-1]) if isinstance(layer, nn.Linear)]

    def encode(self, images: Tensor) -> Tensor:
        """[B, 2, K * d]: the concepts, then their relevance."""
        return torch.stack(self.concepts_and_relevance(images, images.shape[0]), 1)

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        """A concept's activation is the mean of its d numbers, and setting it shifts them all alike."""
        concepts = code[:, 0].unflatten(1, (-1, self.dimension))
        own = concepts.mean(2)
        activations = replace_where(own, override, mask)
        concepts = (concepts + (activations - own)[..., None]).flatten(1)
        return Prediction(self.classify(concepts, code[:, 1]), activations, concepts)
