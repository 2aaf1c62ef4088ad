"""Takes dead and duplicate discovered concepts out of a trained model, as long as its answers stay."""

import copy
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.models.concept_embedding import ConceptEmbeddingModel

_LEAST_SPREAD, _MOST_CORRELATION, _LEAST_KEPT_ANSWERS, _RIDGE = 0.03, 0.8, 0.99, 1e-4
_FEWEST_IMAGES, _WIDEST = 200, 8192


@torch.no_grad()
def pruned(
    model: ConceptEmbeddingModel, features: Tensor, named: Collection[str] = ()
) -> tuple[ConceptEmbeddingModel, dict[str, str | None]]:
    """A model for these backbone `features`, and for each concept that it lacks its duplicate, or None if it was dead.

    The head is fitted anew to the old logits, so a duplicate takes over the other's part. `named` concepts stay.
    """
    if len(features) < _FEWEST_IMAGES or model.width > _WIDEST:
        return model, {}
    code = model.embeddings(features)
    spare = _spare(model, model.decide(code).concepts, named)
    while spare:
        smaller = copy.deepcopy(model, {id(model.backbone): model.backbone})
        smaller.drop_concepts(spare)
        kept = [model.concept_names.index(name) for name in smaller.concept_names]
        # Rows with another image's concepts make the new head listen to the concepts, as the old one does.
        (_, wanted), (inputs, _) = _own_and_swapped(model, code), _own_and_swapped(smaller, code[:, kept])
        fitted, checked = slice(0, None, 2), slice(1, None, 2)
        _fit_head(smaller, inputs[fitted], wanted[fitted])
        if (smaller.head(inputs[checked]).argmax(1) == wanted[checked].argmax(1)).float().mean() >= _LEAST_KEPT_ANSWERS:
            _fit_head(smaller, inputs, wanted)
            return smaller, spare
        spare = dict(list(spare.items())[: len(spare) // 2])
    return model, {}


def _spare(model: ConceptEmbeddingModel, concepts: Tensor, named: Collection[str]) -> dict[str, str | None]:
    """The dead, and then the duplicates from the closest on."""
    names, spread = model.concept_names, concepts.std(0)
    free = torch.tensor([k >= model.labelled_concepts and name not in named for k, name in enumerate(names)])
    free, alive = free.to(spread.device), spread >= _LEAST_SPREAD
    if not alive.any():  # it has learnt nothing yet
        return {}
    spare: dict[str, str | None] = dict.fromkeys(names[k] for k in (free & ~alive).nonzero()[:, 0].tolist())
    likeness = concepts.T.corrcoef().view(len(names), -1).nan_to_num().abs().fill_diagonal_(0)
    likeness *= (free & alive)[:, None] & alive
    while likeness.max() > _MOST_CORRELATION:
        dropped, twin = divmod(int(likeness.argmax()), len(names))
        if free[twin] and spread[twin] < spread[dropped]:
            dropped, twin = twin, dropped
        spare[names[dropped]], likeness[dropped], likeness[:, dropped] = names[twin], 0, 0
    return spare


def _own_and_swapped(model: ConceptEmbeddingModel, code: Tensor) -> tuple[Tensor, Tensor]:
    own = model.decide(code)
    swapped = model.decide(code, own.concepts.roll(1, 0), torch.ones_like(own.concepts, dtype=torch.bool))
    return torch.cat([own.features, swapped.features]), torch.cat([own.logits, swapped.logits])


def _fit_head(model: ConceptEmbeddingModel, inputs: Tensor, logits: Tensor) -> None:
    """Ridge regression for what the head that is left does not give."""
    rows = F.pad(inputs, (0, 1), value=1).double()
    gram = rows.T @ rows
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    change = torch.linalg.solve(gram, rows.T @ (logits - model.head(inputs)).double()).float()
    model.head.weight.add_(change[:-1].T)
    model.head.bias.add_(change[-1])
