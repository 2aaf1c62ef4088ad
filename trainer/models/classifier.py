"""The part of a method that is kept after training."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.models.backbones import Backbone


class Prediction(NamedTuple):
    logits: Tensor
    """[B, classes]"""
    concepts: Tensor
    """[B, K]: probabilities, or activations if the model says so. K is 0 for a model without concepts."""
    features: Tensor
    """[B, D]: the representation that the class is read from."""


class Classifier(nn.Module):
    """Images in 0..1 to a `Prediction`, in two halves so that concepts can be changed without the backbone."""

    concept_names: tuple[str, ...] = ()
    """Labelled concepts first, in the source's order, then discovered ones."""
    labelled_concepts: int = 0
    concepts_are_probabilities: bool = True
    class_reads_concepts: bool = False
    """Whether setting a concept can change the class."""
    dropped_concepts: tuple[str, ...] = ()

    def encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        """Finish from `encode`'s result. Where `mask` [B, K] is true, `override` replaces the concept."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Prediction:
        return self.decide(self.encode(images))

    def first_backbone(self) -> Backbone:
        return next(module for module in self.modules() if isinstance(module, Backbone))

    def logit_layers(self) -> list[nn.Linear]:
        """The layers whose outputs add up to the logits. Without any, the model's confidence is not calibrated."""
        return []

    @torch.no_grad()
    def divide_logits(self, temperature: float) -> None:
        for layer in self.logit_layers():
            for parameter in layer.parameters():
                parameter.div_(temperature)

    def drop_concepts(self, names: Collection[str]) -> None:
        if names:
            raise NotImplementedError

    def contributions(self, code: Tensor, label: int) -> tuple[Tensor, Tensor | None]:
        """What each concept [K] gives to one image's logit for `label`, and the bias if they add up to the logit.

        Unless a model knows better: how far the logit falls when that concept alone is set to 0.
        """
        alone = torch.eye(len(self.concept_names), dtype=torch.bool, device=code.device)
        without = self.decide(code.expand(len(alone), *code.shape[1:]), torch.zeros_like(alone).float(), alone)
        return self.decide(code).logits[0, label] - without.logits[:, label], None


class BlackBox(Classifier):
    """A backbone, a neck and a head, with no concepts."""

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head

    def encode(self, images: Tensor) -> Tensor:
        return self.neck(self.backbone(images))

    def decide(self, code: Tensor, override: Tensor | None = None, mask: Tensor | None = None) -> Prediction:
        return Prediction(self.head(code), code[:, :0], code)

    def logit_layers(self) -> list[nn.Linear]:
        return [self.head] if isinstance(self.head, nn.Linear) else []


def discovered_names(count: int, taken: Collection[str] = ()) -> tuple[str, ...]:
    names = (f"concept_{number}" for number in itertools.count())
    return tuple(itertools.islice((name for name in names if name not in taken), count))


def replace_where(values: Tensor, override: Tensor | None, mask: Tensor | None) -> Tensor:
    return values if override is None or mask is None else torch.where(mask, override.to(values.dtype), values)
