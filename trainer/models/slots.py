"""BotCL's model: each concept is a learned query, and is present as far as it attends to the feature map."""

import math

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier, Prediction, discovered_names, replace_where
from trainer.models.heads import perceptron
from trainer.models.spec import ModelSpec

WIDTH = 128


def position_code(rows: int, columns: int) -> Tensor:
    """[rows * columns, WIDTH]: sines and cosines of the place down and across."""
    places = torch.cartesian_prod(torch.arange(1, rows + 1) / rows, torch.arange(1, columns + 1) / columns)
    angles = 2 * math.pi * places[..., None] / 10_000 ** (torch.arange(WIDTH // 4) / (WIDTH // 4))
    return torch.cat([angles.sin(), angles.cos()], 2).flatten(1)


class SlotModel(Classifier):
    class_reads_concepts = True
    positions: Tensor

    def __init__(self, spec: ModelSpec, concepts: int) -> None:
        super().__init__()
        self.concept_names = discovered_names(concepts)
        self.backbone = build_backbone(spec)
        self.backbone.check_image_size(spec)
        with torch.no_grad():
            blank = torch.zeros(1, 3, spec.image_size, spec.image_size)
            _, self.channels, rows, columns = self.backbone.eval().feature_map(blank).shape
        self.backbone.train()
        if rows * columns == 1:
            raise InputError(
                f"backbone: at {spec.image_size} pixels {spec.backbone} ends in one position, so there is nothing to "
                "attend to. Use --backbone small, or a larger data.image_size."
            )
        self.reduce = nn.Sequential(nn.Conv2d(self.channels, WIDTH, 1), nn.BatchNorm2d(WIDTH), nn.ReLU())
        self.register_buffer("positions", position_code(rows, columns), persistent=False)
        self.keys = perceptron(WIDTH, WIDTH, WIDTH, WIDTH)
        self.queries = nn.Linear(WIDTH, concepts, bias=False)
        self.head = nn.Linear(concepts, spec.classes)
        self._start_unsaturated(concepts, rows * columns)

    @torch.no_grad()
    def _start_unsaturated(self, concepts: int, places: int) -> None:
        """Gives every score a start under 0, so that a concept's attention adds up to about a half.

        From scores near 0 it would add up to half the places. There tanh is 1 in every image, and has no gradient.
        """
        score = math.log(2 * places - 1) / concepts  # `attend` multiplies like scores by their number
        last = self.keys[-1]
        assert isinstance(last, nn.Linear)
        last.bias[0] = math.sqrt(score * math.sqrt(WIDTH))
        self.queries.weight[:, 0] = -last.bias[0]

    def attend(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The attention [B, K, places] and the features [B, places, WIDTH]."""
        features = self.reduce(self.backbone.feature_map(images)).flatten(2).transpose(1, 2)
        scores = self.queries(self.keys(features + self.positions)).transpose(1, 2) / math.sqrt(WIDTH)
        # Sums of magnitudes: the published signed sums pass through 0.
        sums = scores.abs().sum(2, keepdim=True) + 1e-6
        return (scores / sums * sums.sum(1, keepdim=True)).sigmoid(), features

    def encode(self, images: Tensor) -> Tensor:
        return self.attend(images)[0].sum(2).tanh()

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        concepts = replace_where(code, override, mask)
        return Prediction(self.head(concepts), concepts, concepts)

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor]:
        return code[0] * self.head.weight[label], self.head.bias[label]
