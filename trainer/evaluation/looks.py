"""What a finished model makes of some images, from its backbone to its answer."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.classifier import Classifier, Prediction
from trainer.models.parts import part_model_in


class Look(NamedTuple):
    """One row an image, on the host."""

    features: Tensor
    """The backbone's, as its head reads them."""
    unit: Tensor
    """The same before any whitening, which was fitted to the model's own answers, and of length 1."""
    logits: Tensor
    concepts: Tensor


def with_features(model: Classifier, inputs: Tensor) -> tuple[Prediction, Tensor, Tensor]:
    """Also a `Look`'s features and unit rows. A model that reads only a feature map gives its head's input instead."""
    backbone = model.first_backbone()
    if parts := part_model_in(model):
        stored = backbone.stored(inputs)
        return model(stored), backbone(stored), F.normalize(parts.erasure(stored[:, : backbone.width]), dim=1)
    seen: dict[str, Tensor] = {}
    hooks = [backbone.register_forward_hook(lambda _, __, output: seen.update(features=output))]
    if backbone.whitening is not None:
        hooks.append(backbone.whitening.register_forward_pre_hook(lambda _, given: seen.update(raw=given[0])))
    try:
        prediction = model(inputs)
    finally:
        for hook in hooks:
            hook.remove()
    features = seen.get("features", prediction.features)
    return prediction, features, F.normalize(seen.get("raw", features).float(), dim=1)


@torch.no_grad()
def look(model: Classifier, batches: Iterable[Tensor]) -> Look:
    parts = []
    for inputs in batches:
        prediction, features, unit = with_features(model, inputs)
        parts.append([part.float().cpu() for part in (features, unit, prediction.logits, prediction.concepts)])
    return Look(*map(torch.cat, zip(*parts, strict=True)))
