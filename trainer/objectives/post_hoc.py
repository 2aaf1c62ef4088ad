"""Fitting concepts and a sparse head to a frozen backbone."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor

from trainer.errors import InputError
from trainer.models.bottlenecks import PostHocBottleneck

_log = logging.getLogger(__name__)
NO_ZERO = "writes fitted concept vectors into its parameters, of which DeepSpeed keeps a copy of its own"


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
            "The backbone is frozen and has random weights. Give a pretrained one, such as --backbone resnet18."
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
