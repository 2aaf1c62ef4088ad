"""The losses that make a concept embedding model's class follow from its concepts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.collectives import from_previous_row
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.objectives.supervised import at_least_float32


def weighted_class_loss(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    losses = F.cross_entropy(at_least_float32(logits), labels, reduction="none", label_smoothing=smoothing)
    return (losses * weights).mean()


def swap_losses(
    model: ConceptEmbeddingModel, code: Tensor, own: list[Tensor], streams: int, has_table: bool, smoothing: float
) -> dict[str, Tensor]:
    """Each row gets another image's concepts, which must bring that image's class, and its logits.

    `own` holds the rows' concepts, logits, true concepts, labels and weights, as columns.
    """
    concepts, logits, truth, labels, weights = _from_other_images(own, streams)
    everywhere = torch.ones_like(concepts, dtype=torch.bool)

    def answer(given: Tensor) -> Tensor:
        return at_least_float32(model.head(model.mix(code, given, everywhere)[0]))

    with_true = with_predicted = answer(concepts)
    if has_table:  # a text model's guess is no truer than the model's own
        with_true = answer(torch.where((truth == 0) | (truth == 1), truth, concepts))
    swap = weighted_class_loss(with_true, labels[:, 0].long(), weights[:, 0].detach(), smoothing)
    # An image leaks into a few logits, which a mean over hundreds of classes would drown.
    return {"swap": swap, "leak": F.mse_loss(with_predicted, logits) * max(1, logits.shape[1] / 32)}


def _from_other_images(columns: list[Tensor], streams: int) -> tuple[Tensor, ...]:
    """Each row gets its predecessor's, stream by stream, so that the pairs are the same on any number of ranks."""
    rows = torch.cat(columns, 1).unflatten(0, (streams, -1)).transpose(0, 1)
    return from_previous_row(rows).transpose(0, 1).flatten(0, 1).split([part.shape[1] for part in columns], 1)
