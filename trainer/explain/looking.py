"""What a model's backbone sees in a set of images, beside what the model makes of them."""

from typing import NamedTuple

from torch import Tensor

from data_shards import ImageSet
from trainer.evaluation.looks import look
from trainer.prediction.model import StoredModel


class Look(NamedTuple):
    """One row per image, in the set's order, on the host."""

    features: Tensor
    """Of length 1, before any layer that was fitted to labels, unless the backbone itself was."""
    probabilities: Tensor


def look_at(predictor: StoredModel, images: ImageSet) -> Look:
    """One pass, over the stored features if the model has them. It reads no labels."""
    seen = look(predictor.model, (batch.views["eval"] for batch in predictor.pass_over(images.without_labels())))
    return Look(seen.unit, seen.logits.softmax(1))
