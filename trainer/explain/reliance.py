"""Which classes lean on which concepts, measured by switching each present concept off."""

import numpy as np
import torch
from torch import Tensor

from trainer.models.classifier import Classifier

_CHUNK = 256


@torch.no_grad()
def reliance(model: Classifier, codes: Tensor, levels: np.ndarray) -> np.ndarray:
    """[classes, K]: each concept's share in how far the log-odds of a class's images fall without it.

    `levels` holds each concept's "off" and "on". A class that no code is given, or that needs no concept, has zeros.
    """
    off, on = torch.tensor(levels, dtype=torch.float32, device=codes.device)
    own = model.decide(codes)
    labels = own.logits.argmax(1)
    before = _log_odds(own.logits, labels)
    falls = torch.zeros(own.logits.shape[1], len(off), device=codes.device)
    for pairs in (own.concepts >= (off + on) / 2).nonzero().split(_CHUNK):
        if len(pairs):
            rows, columns = pairs.T
            alone = columns[:, None] == torch.arange(len(off), device=codes.device)
            after = _log_odds(model.decide(codes[rows], off.expand(alone.shape), alone).logits, labels[rows])
            falls.index_put_((labels[rows], columns), before[rows] - after, accumulate=True)
    falls.clamp_(min=0)
    return (falls / falls.sum(1, keepdim=True)).nan_to_num().cpu().numpy()


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """Unlike a probability, these still fall where the model stays sure."""
    return logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)
