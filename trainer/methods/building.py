"""From a run's settings and data to its method."""

from typing import Any

import numpy as np
import torch

from data_shards import ImageSet
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.errors import InputError
from trainer.methods import method_class, settings_class
from trainer.methods.base import Method
from trainer.models.spec import ModelSpec


def resolve_auto(config: Config, source: ImageSet) -> Config:
    """Settle the image size and the backbone from the source's own images."""
    config = config.model_copy(deep=True)
    method = method_class(config.method)
    if config.data.image_size == "auto":
        side = np.median(source.sizes.min(1))
        config.data.image_size = method.auto_image_size or (32 if side <= 64 else min(224, int(side) // 32 * 32))
    if config.backbone == "auto":
        config.backbone = method.auto_backbones[config.data.image_size > 32]
    return config


def build_method(config: Config, splits: Splits, architecture: dict[str, Any] | None = None) -> Method:
    source, kind, stored = splits.source, method_class(config.method), config.network.stored_features
    if stored and kind.needs_pixels:
        raise InputError(
            f"network.stored_features: {config.method} cannot do without the images, since it {kind.needs_pixels}. "
            "Set it to false; network.frozen_layers saves some of the work."
        )
    if stale := [name for name in ("setup", "read_words", "read_features", "after_init") if hasattr(kind, name)]:
        raise InputError(f"method: nothing would call {config.method}'s {stale[0]}. Do that work in prepare(given).")
    spec = ModelSpec(
        config.backbone,
        int(config.data.image_size),
        source.class_names,
        source.concept_names,
        source.concept_groups,
        config.network,
        architecture,
        word_concepts=splits.word_concepts,
        frozen=stored,
    )
    torch.manual_seed(config.seed)
    method = kind(spec, settings_class(config.method).model_validate(config.options))
    method.uses_stored_features |= stored
    method.model.first_backbone().check_image_size(spec)
    return method
