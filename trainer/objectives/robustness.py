"""SENN's demand that the relevances be the classifier's local slope with respect to the concepts."""

import torch
from torch import Tensor

from trainer.collectives import sum_over_ranks
from trainer.objectives.supervised import at_least_float32

NO_ZERO = "takes gradients inside its forward pass, which DeepSpeed's hooks mistake for the backward pass"


def robustness_loss(
    inputs: Tensor, logits: Tensor, concepts: Tensor, relevance: Tensor, draws: Tensor | None = None
) -> Tensor:
    """The Frobenius norm, over the global batch, of d log p / d inputs - (d concepts / d inputs) relevance.

    That takes a backward pass for each class. With uniform `draws` [B, classes] it takes one: each image's matrix is
    multiplied by random signs, which estimates the squared norm without bias.
    """
    log_probabilities = at_least_float32(logits).log_softmax(1)
    if draws is None:
        directions = torch.eye(logits.shape[1], device=logits.device)[:, None].expand(-1, len(logits), -1)
    else:
        directions = torch.where(draws < 0.5, -1.0, 1.0)[None]
    squares = []
    for direction in directions.to(log_probabilities.dtype):
        along_concepts = (relevance * direction[:, None]).sum(2).to(concepts.dtype)
        outputs = (log_probabilities, concepts)
        (difference,) = torch.autograd.grad(outputs, inputs, (direction, -along_concepts), create_graph=True)
        squares.append(at_least_float32(difference).square().sum())
    return (sum_over_ranks(torch.stack(squares).sum()) + 1e-12).sqrt()
