"""Fitting concepts and a sparse head to a frozen backbone."""

import logging
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor

from trainer.errors import InputError
from trainer.models.bottlenecks import PostHocBottleneck
from trainer.models.clip import concept_vectors
from trainer.models.spec import ModelSpec

_log = logging.getLogger(__name__)
NO_ZERO = "writes fitted concept vectors into its parameters, of which DeepSpeed keeps a copy of its own"
_MOST_IMAGES_FOR_MARGINS = 10_000


class PlaneSettings(Protocol):
    examples: int
    svm_c: float
    concept_prompt: str | None


class Planes:
    """Gives a model its planes: from the concepts' names if there is a prompt for them, and otherwise from SVMs."""

    def __init__(self, model: PostHocBottleneck, spec: ModelSpec, settings: PlaneSettings) -> None:
        self.names, self.settings = spec.concept_names, settings
        prompt = settings.concept_prompt
        self.vectors = concept_vectors(model.backbone, spec, prompt) if prompt else None

    def read_labels(self, concepts: np.ndarray, seed: int) -> None:
        self.concepts = concepts
        if self.vectors is None:
            self.examples = choose_examples(concepts, self.names, self.settings.examples, seed)

    def fit(self, model: PostHocBottleneck, sweep: Callable[..., Tensor]) -> None:
        if self.vectors is None:
            fit_planes(model, sweep, self.examples, self.settings.svm_c)
            return
        assert model.middles is not None and model.margins is not None
        model.planes.weight.copy_(self.vectors)
        model.planes.bias.zero_()
        rows = np.arange(0, len(self.concepts), -(-len(self.concepts) // _MOST_IMAGES_FOR_MARGINS))
        code = sweep("source", model.encode, rows)
        scores = (code[:, : len(self.names)] - model.level(code)).cpu()
        middles, margins = middles_and_margins(scores, torch.from_numpy(self.concepts[rows]))
        model.middles.copy_(middles)
        model.margins.copy_(margins)


def middles_and_margins(scores: Tensor, concepts: Tensor) -> tuple[Tensor, Tensor]:
    """Halfway between each concept's mean scores where it is present and absent, and how far those lie from there.

    A name may hardly separate them, so a margin is at least the scores' spread. Without labels, the middle is the mean.
    """
    present, absent = ((scores * (concepts == value)).sum(0) / (concepts == value).sum(0) for value in (1, 0))
    middles, margins = (present + absent) / 2, (present - absent) / 2
    return middles.where(middles.isfinite(), scores.mean(0)), margins.fmax(scores.std(0, correction=0)).clamp(min=1e-6)


def choose_examples(concepts: np.ndarray, names: tuple[str, ...], count: int, seed: int) -> list[np.ndarray]:
    """For each concept, `count` rows where it is present and then as many where it is absent; scarce ones repeat."""
    random, examples = np.random.RandomState(seed), []
    for name, column in zip(names, concepts.T, strict=True):
        present, absent = np.flatnonzero(column == 1), np.flatnonzero(column == 0)
        if not len(present) or not len(absent):
            raise InputError(
                f"The concept {name!r} is never {'absent' if len(present) else 'present'} in data.source, so no plane "
                "can be fitted for it. Leave it out of the concept table."
            )
        examples.append(np.concatenate([random.choice(rows, count, len(rows) < count) for rows in (present, absent)]))
    return examples


def fit_planes(
    model: PostHocBottleneck, sweep: Callable[..., Tensor], examples: list[np.ndarray], penalty: float
) -> None:
    """A linear SVM for each concept, with C = `penalty`."""
    if not model.backbone.pretrained:
        _log.warning(
            "The backbone is frozen and has random weights. Give a pretrained one, such as --backbone resnet18.tv_in1k."
        )
    rows = np.unique(examples)
    features = sweep("source", model.backbone, rows, "train").cpu().numpy()
    for concept, own in enumerate(examples):
        svm = SVC(kernel="linear", C=penalty, tol=1e-6)
        svm.fit(features[np.searchsorted(rows, own)], np.repeat([1, 0], len(own) // 2))
        model.planes.weight[concept] = torch.tensor(svm.coef_[0])
        model.planes.bias[concept] = float(svm.intercept_[0])


def elastic_net(weight: Tensor) -> Tensor:
    return 0.99 * weight.abs().sum() + 0.01 * weight.square().sum()
