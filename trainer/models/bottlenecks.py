"""Models in which each concept is one number."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction, discovered_names, replace_where
from trainer.models.spec import ModelSpec


class ConceptBottleneck(Classifier):
    """A linear head on the concepts' probabilities."""

    class_reads_concepts = True

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.concept_names, self.labelled_concepts = spec.concept_names, spec.concepts
        self.backbone = build_backbone(spec)
        self.score = nn.Linear(self.backbone.width, spec.concepts)
        self.head = nn.Linear(spec.concepts, spec.classes)

    def encode(self, images: Tensor) -> Tensor:
        """The concepts' logits."""
        return self.score(self.backbone(images))

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        concepts = replace_where(code.sigmoid(), override, mask)
        return Prediction(self.head(concepts), concepts, concepts)

    def logit_layers(self) -> list[nn.Linear]:
        return [self.head]

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        return code[0].sigmoid() * self.head.weight[label], self.head.bias[label]


class PostHocBottleneck(Classifier):
    """A linear head on the distances of a frozen backbone's features from one plane per concept.

    A concept's "probability" is a fixed squashing of its plane's decision value, 0.05 and 0.95 on the two margins.
    Setting it to 0 or 1 puts the image on that margin. Planes from text have no margins of their own, so
    `from_text` adds each concept's middle, above the image's `level`, and its margin. The class depends on neither.
    """

    class_reads_concepts = True
    SHARPNESS = 3.0
    middles: Tensor | None
    margins: Tensor | None

    def __init__(self, spec: ModelSpec, residual_concepts: int = 0, from_text: bool = False) -> None:
        super().__init__()
        self.concept_names = spec.concept_names + discovered_names(residual_concepts, taken=spec.concept_names)
        self.labelled_concepts = spec.concepts
        self.backbone = build_backbone(spec).requires_grad_(False).eval()
        self.planes = nn.Linear(self.backbone.width, spec.concepts)
        self.head = nn.Linear(spec.concepts, spec.classes)
        self.register_buffer("middles", torch.zeros(spec.concepts) if from_text else None)
        self.register_buffer("margins", torch.ones(spec.concepts) if from_text else None)
        self.residual_planes = self.residual_head = None
        if residual_concepts:
            self.residual_planes = nn.Linear(self.backbone.width, residual_concepts, bias=False)
            self.residual_head = nn.Linear(residual_concepts, spec.classes, bias=False)
            nn.init.zeros_(self.residual_head.weight)

    def train(self, mode: bool = True) -> "PostHocBottleneck":
        super().train(mode).backbone.eval()
        return self

    def _lengths(self) -> Tensor:
        return self.planes.weight.norm(dim=1).clamp(min=1e-6)

    def scores(self, features: Tensor) -> Tensor:
        """[B, K]: the labelled concepts' distances, then the residual ones'."""
        distances = self.planes(features) / self._lengths()
        if self.residual_planes is None:
            return distances
        return torch.cat([distances, F.linear(features, F.normalize(self.residual_planes.weight, dim=1))], 1)

    def encode(self, images: Tensor) -> Tensor:
        return self.scores(self.backbone(images))

    def level(self, code: Tensor) -> Tensor:
        """[B, 1]: how near each image lies to all the texts at once, which differs by domain and says nothing.

        It is shrunk, so that one of only a few concepts is not measured against itself.
        """
        return code[:, : self.labelled_concepts].sum(1, keepdim=True) / (self.labelled_concepts + 2)

    def logit_layers(self) -> list[nn.Linear]:
        return [self.head] if self.residual_head is None else [self.head, self.residual_head]

    def _head_weight(self) -> Tensor:
        return torch.cat([head.weight for head in self.logit_layers()], 1)

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        residual = (0, code.shape[1] - self.labelled_concepts)
        slopes = self.SHARPNESS * F.pad(
            self._lengths() if self.margins is None else 1 / self.margins, residual, value=1
        )
        middles = 0 if self.middles is None else F.pad(self.middles + self.level(code), residual)
        concepts = replace_where(((code - middles) * slopes).sigmoid(), override, mask)
        if override is not None:
            code = replace_where(code, middles + override.logit().clamp(-self.SHARPNESS, self.SHARPNESS) / slopes, mask)
        return Prediction(F.linear(code, self._head_weight(), self.head.bias), concepts, code)

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        return code[0] * self._head_weight()[label], self.head.bias[label]
