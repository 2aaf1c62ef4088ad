"""Losses on labelled images."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch
from trainer.collectives import from_previous_row, masked_mean
from trainer.models.concept_embedding import ConceptEmbeddingModel


def labels_of(batch: Batch) -> Tensor:
    assert batch.labels is not None, "this stream is unlabelled"
    return batch.labels


def concepts_of(batch: Batch) -> Tensor:
    assert batch.concepts is not None, "this stream has no concept labels"
    return batch.concepts


def joined(batches: Collection[Batch]) -> tuple[Tensor, Tensor, Tensor]:
    """The training views, labels and random draws of several labelled batches, end to end."""
    images, draws = [batch.views["train"] for batch in batches], [batch.random for batch in batches]
    return torch.cat(images), torch.cat([labels_of(batch) for batch in batches]), torch.cat(draws)


def class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(at_least_float32(logits), labels)


def concept_loss(logits: Tensor, concepts: Tensor) -> Tensor:
    """Binary cross-entropy, averaged over the global batch's known entries (-1 is unknown)."""
    logits = at_least_float32(logits)
    entries = F.binary_cross_entropy_with_logits(logits, concepts.clamp(min=0).to(logits.dtype), reduction="none")
    return masked_mean(entries, concepts >= 0)


def accuracy(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels).float().mean()


def random_interventions(batch: Batch, probability: float, rows: int) -> tuple[Tensor | None, Tensor | None]:
    """RandInt: the override and mask that replace each known concept by its label with `probability`.

    The batch's rows come first; the mask is false in the rest of the `rows`.
    """
    if not probability:
        return None, None
    concepts = concepts_of(batch)
    chosen = (batch.random[:, : concepts.shape[1]] < probability) & (concepts >= 0)
    below = (0, 0, 0, rows - len(concepts))
    return F.pad(concepts.clamp(min=0), below), F.pad(chosen, below)


def swap_loss(model: ConceptEmbeddingModel, features: Tensor, batch: Batch) -> Tensor:
    """Gives each image another image's true concepts, and asks for that image's class.

    RandInt alone leaves the class free to leak through the embeddings: on the source the concepts are already
    right, so replacing them teaches little. Here only the concepts can give the answer. The backbone gets no
    gradient, since it would learn to forget the class.
    """
    concepts = from_previous_row(concepts_of(batch))
    prediction = model.decide(model.embeddings(features.detach()), concepts.clamp(min=0), concepts >= 0)
    return class_loss(prediction.logits, from_previous_row(labels_of(batch)))


def concept_swap_loss(model: ConceptEmbeddingModel, features: Tensor, concepts: Tensor, labels: Tensor) -> Tensor:
    """`swap_loss` for concepts that may be predicted. Those get a gradient, and so learn to tell the class."""
    borrowed = from_previous_row(torch.cat([concepts, labels[:, None].to(concepts.dtype)], 1))
    everywhere = torch.ones_like(concepts, dtype=torch.bool)
    prediction = model.decide(model.embeddings(features.detach()), borrowed[:, :-1], everywhere)
    return class_loss(prediction.logits, borrowed[:, -1].long())


def at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
