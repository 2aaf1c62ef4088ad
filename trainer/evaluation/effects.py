"""What switching one concept does to an answer. Every figure that a reader sees for a concept's worth comes from it."""

import torch
from torch import Tensor

from trainer.models.classifier import Classifier

_CHUNK = 256


@torch.no_grad()
def effects(model: Classifier, codes: Tensor, labels: Tensor, pairs: Tensor, levels: Tensor | None = None) -> Tensor:
    """For each of the `pairs` [P, 2] of a row and a concept: how far its label's log-odds fall when that is switched.

    `levels` [2, K] holds each concept's "off" and "on", by default 0 and 1.
    """
    own, columns = model.decide(codes), torch.arange(len(model.concept_names), device=codes.device)
    off, on = (0.0, 1.0) if levels is None else levels
    switched = torch.where(own.concepts >= (off + on) / 2, off, on)
    before, falls = _log_odds(own.logits, labels), [codes.new_zeros(0)]
    for rows, concepts in (some.T for some in pairs.split(_CHUNK) if len(some)):
        after = model.decide(codes[rows], switched[rows], concepts[:, None] == columns).logits
        falls.append(before[rows] - _log_odds(after, labels[rows]))
    return torch.cat(falls).round(decimals=5)  # a concept that is not read has exactly 0, in a batch of any size


def effects_on_one(model: Classifier, code: Tensor, label: int, levels: Tensor | None = None) -> Tensor:
    """[K]"""
    columns = torch.arange(len(model.concept_names), device=code.device)
    return effects(model, code, columns.new_tensor([label]), torch.stack([0 * columns, columns], 1), levels)


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Unlike a probability, these still fall where the model stays sure."""
    rivals = logits.scatter(1, labels[:, None], -1e9).logsumexp(1)
    return logits.gather(1, labels[:, None])[:, 0] - rivals * (logits.shape[1] > 1)
