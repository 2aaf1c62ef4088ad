"""What a model's backbone sees in a set of images, beside what the model makes of them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.prediction import StoredModel


class Look(NamedTuple):
    """One row per image, in the set's order, on the host."""

    features: Tensor
    """Of length 1, before any layer that was fitted to labels, unless the backbone itself was."""
    probabilities: Tensor


@torch.no_grad()
def look_at(predictor: StoredModel, images: ImageSet) -> Look:
    """One pass, over the stored features if the model has them. It reads no labels."""
    pooled: list[Tensor] = []
    places, features, probabilities = [], [], []
    hook = predictor.model.first_backbone().register_forward_hook(lambda _, __, output: pooled.append(output))
    with hook:
        for batch in predictor._pass_over(images.without_labels()):
            given = batch.views["eval"]
            prediction = predictor.model(given)
            # A model that reads the backbone's feature map never asks for the pooled features.
            own = given if given.ndim == 2 else pooled[0] if pooled else prediction.features
            pooled.clear()
            places.append(batch.index[batch.valid].cpu())
            features.append(F.normalize(own[batch.valid].float(), dim=1).cpu())
            probabilities.append(prediction.logits[batch.valid].float().softmax(1).cpu())
    order = torch.cat(places).argsort()
    return Look(torch.cat(features)[order], torch.cat(probabilities)[order])
