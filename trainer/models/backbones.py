"""Builds a backbone by its name: built in, from timm or from transformers."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

from trainer.errors import InputError
from trainer.models.backbone import Backbone
from trainer.models.small import BUILT_IN
from trainer.models.spec import ModelSpec
from trainer.models.timm_backbone import Timm
from trainer.models.transformers_backbone import Transformers
from trainer.models.whitening import Whitening


class BuiltIn(Backbone):
    net: nn.Sequential

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, *BUILT_IN[spec.backbone](), ([0.5] * 3, [0.5] * 3))
        self.pretrained = False
        self.recompute = False

    def features(self, normalised: Tensor) -> Tensor:
        return self._unpooled(normalised).mean((2, 3))

    def _unpooled(self, normalised: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint_sequential(self.net, len(self.net), normalised, use_reentrant=False)
        return self.net(normalised)

    def layers(self) -> list[list[nn.Parameter]]:
        return [list(layer.parameters()) for layer in self.net]

    def checkpoint_activations(self) -> None:
        self.recompute = True


def _is_transformers(spec: ModelSpec) -> bool:
    name = spec.backbone
    return (
        bool(spec.architecture) or ("/" in name and not name.startswith("timm/")) or Path(name, "config.json").is_file()
    )


def build_backbone(spec: ModelSpec) -> Backbone:
    name = spec.backbone
    backbone: Backbone
    if spec.network.weights and (name in BUILT_IN or _is_transformers(spec)):
        raise InputError(
            f"network.weights is for timm backbones, and {name} is not one. Give a model's folder as backbone."
        )
    if name in BUILT_IN:
        backbone = BuiltIn(spec)
    elif _is_transformers(spec):
        backbone = Transformers(spec)
    else:
        backbone = Timm(spec)
    if spec.network.inner_features:
        backbone.add_inner_features(spec)
    if spec.network.regions:
        backbone.add_regions(spec)
    if spec.network.whitening:
        backbone.whitening = Whitening(backbone.width)
    layers = backbone.layers()
    if spec.network.frozen_layers > len(layers):
        raise InputError(f"network.frozen_layers: {name} has only {len(layers)} layers.")
    for layer in layers[: spec.network.frozen_layers]:
        for parameter in layer:
            parameter.requires_grad_(False)
    if spec.network.stored_features:
        backbone.requires_grad_(False)
    if spec.network.activation_checkpointing:
        backbone.checkpoint_activations()
    return backbone
