"""The report's concept switches. The model answers every combination here, so the page needs no model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.evaluation.effects import effects_on_one
from trainer.evaluation.prototypes import most_relevant
from trainer.prediction.model import StoredModel

MOST_SWITCHES = 8
_ANSWERS_SHOWN, _CHUNK = 3, 256


def switch_levels(predictor: StoredModel, source_concepts: np.ndarray) -> np.ndarray:
    """[2, K]: each concept's "off" and "on". For activations, their 5th and 95th percentiles in the source."""
    if predictor.model.concepts_are_probabilities:
        return np.repeat([[0.0], [1.0]], source_concepts.shape[1], axis=1)
    return np.percentile(source_concepts, [5, 95], axis=0)


@torch.no_grad()
def switchboard(predictor: StoredModel, pixels: Tensor, levels: np.ndarray) -> dict[str, Any]:
    return switchboard_of_code(predictor, predictor.model.encode(pixels.to(predictor.device)), levels)


@torch.no_grad()
def switchboard_of_code(predictor: StoredModel, code: Tensor, levels: np.ndarray) -> dict[str, Any]:
    """The concepts that move one image's answer most, and the answers when any of them are flipped.

    Bit i of a row's number in `answers` says that switch i is flipped; the others keep the model's own value.
    """
    model, device = predictor.model, predictor.device
    own = model.decide(code)
    off, on = torch.tensor(levels, dtype=torch.float32, device=device)
    is_on = own.concepts[0] >= (off + on) / 2
    flipped = torch.where(is_on, off, on)

    def logits(masks: Tensor) -> Tensor:
        return torch.cat(
            [
                model.decide(code.expand(len(mask), *code.shape[1:]), flipped.expand(mask.shape), mask).logits
                for mask in masks.split(_CHUNK)
            ]
        )

    label = int(own.logits.argmax())
    effects = effects_on_one(model, code, label, torch.stack([off, on]))
    columns = effects.abs().topk(min(MOST_SWITCHES, len(effects))).indices
    columns = columns[effects[columns].argsort(descending=True, stable=True)]
    masks = torch.zeros(2 ** len(columns), len(flipped), dtype=torch.bool, device=device)
    bits = torch.arange(len(masks), device=device)[:, None] >> torch.arange(len(columns), device=device)
    masks[:, columns] = (bits & 1).bool()
    top = logits(masks).softmax(1).topk(min(_ANSWERS_SHOWN, len(predictor.class_names)))
    switches = [
        {
            "name": predictor.concept_names[column],
            "value": float(own.concepts[0, column]),
            "on": bool(is_on[column]),
            "flipped_value": float(flipped[column]),
            "effect": float(effects[column]),
        }
        for column in columns.tolist()
    ]
    return {
        "label": predictor.class_names[label],
        "most_relevant": most_relevant(model, own.concepts[0], effects),
        "switches": switches,
        # Each row: class numbers, then their probabilities in thousandths.
        "answers": torch.cat([top.indices, (top.values * 1000).round().long()], 1).tolist(),
    }
