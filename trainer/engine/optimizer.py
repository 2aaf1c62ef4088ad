"""One fused optimiser with parameter groups, and a learning rate that depends on the step alone."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

from trainer.config import Optim
from trainer.methods.base import Method
from trainer.models.backbones import Backbone


def state_keys(settings: Optim) -> tuple[str, ...]:
    """The optimiser's tensors that have each parameter's shape."""
    return ("momentum_buffer",) if settings.name == "sgd" else ("exp_avg", "exp_avg_sq")


def build_optimizer(method: Method, settings: Optim) -> torch.optim.Optimizer:
    scales = _learning_rate_scales(method, settings)
    by_scale = defaultdict(list)
    for parameter in method.parameters():
        if parameter.requires_grad:
            by_scale[scales[parameter]].append(parameter)
    groups = [{"params": parameters, "lr_scale": scale} for scale, parameters in by_scale.items()]
    groups = groups or [{"params": [], "lr_scale": 1.0}]  # a method may have nothing to train
    shared: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "fused": True}
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=settings.momentum, nesterov=True, **shared)
    kind = torch.optim.AdamW if settings.name == "adamw" else torch.optim.Adam
    return kind(groups, betas=(settings.momentum, 0.999), **shared)


def _learning_rate_scales(method: Method, settings: Optim) -> dict[nn.Parameter, float]:
    scales = dict.fromkeys(method.parameters(), 1.0)
    for module, scale in method.learning_rate_scales().items():
        for parameter in module.parameters():
            scales[parameter] *= scale
    for backbone in (module for module in method.modules() if isinstance(module, Backbone)):
        whole = settings.backbone_lr_scale if backbone.pretrained else 1.0
        for depth, layer in enumerate(reversed(backbone.layers())):
            for parameter in layer:
                scales[parameter] *= whole * settings.layer_decay**depth
    return scales


def learning_rate(settings: Optim, step: int, steps: int) -> float:
    warmup = min(1.0, (step + 1) / (settings.warmup_steps + 1))
    if settings.schedule == "cosine":
        return settings.lr * warmup * (1 + math.cos(math.pi * step / steps)) / 2
    if settings.schedule == "inverse":
        return settings.lr * warmup * (1 + settings.decay_rate * step) ** -0.75
    return settings.lr * warmup
