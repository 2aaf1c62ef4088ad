"""Which classes lean on which concepts, measured by switching them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.evaluation.effects import effects
from trainer.models.classifier import Classifier


@torch.no_grad()
def reliance(model: Classifier, codes: Tensor, levels: np.ndarray) -> np.ndarray:
    """[classes, K]: each concept's share in how far the log-odds of a class's images fall when it is switched off.

    `levels` holds each concept's "off" and "on". A concept has no share if switching it on harms the class's others.
    """
    both, own = torch.tensor(levels, dtype=torch.float32, device=codes.device), model.decide(codes)
    labels, is_present = own.logits.argmax(1), own.concepts >= both.mean(0)
    members = F.one_hot(labels, own.logits.shape[1]).T.float()
    is_tried, falls = (members @ is_present.float() > 0)[labels], torch.zeros_like(own.concepts)
    falls[is_tried] = effects(model, codes, labels, is_tried.nonzero(), both)
    shares = (members @ (falls * is_present)).clamp(min=0) * (members @ (falls * ~is_present) <= 0)
    return (shares / shares.sum(1, keepdim=True)).nan_to_num().cpu().numpy()
