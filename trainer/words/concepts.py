"""Turns a text model's similarities into concept labels for the labelled images."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import look_up, some_of_each
from trainer.words.reader import Reader

_log = logging.getLogger(__name__)
TEMPLATES = ("{}", "a photo of something that {}", "it {}")
# Some images resemble every phrase more than others do. These and the user's other phrases measure that.
_NEUTRAL = (
    *("is small", "is large", "is dark", "is colourful"),
    *("has a pattern", "has a smooth surface", "has several parts", "is heavy"),
)
_SLOPE, _OFFSET = 0.3, -1.5
"""Of the logistic curve, fitted to the development phrases in benchmarks/explanations/phrases."""
_SUREST, _FEWEST_IN_A_FAMILY = 0.99, 3
_LEAST_LOGIT, _LEAST_BETWEEN_CLASSES, _MOST_CORRELATION, _LEAST_AUC = 1.0, 0.03, 0.9, 0.6


def label_with_words(images: ImageSet, phrases: Sequence[str], reader: Reader) -> tuple[ImageSet, list[str]]:
    """The images with a probability wherever a phrase's column was unknown, and warnings about the phrases.

    Of a large set only some of each class are scored. The others get their class's value.
    """
    rows, columns = (
        some_of_each(images.labels, images.content_ids),
        [images.concept_names.index(phrase) for phrase in phrases],
    )
    logits = _logits(images.subset(rows), phrases, reader)
    scores, between = drawn_to_classes(logits, images.labels, rows)
    given = images.concepts[:, columns]
    guessed = np.column_stack([probabilities(own, known) for own, known in zip(scores.T, given.T, strict=True)])
    concepts = images.concepts.astype(np.float32)
    concepts[:, columns] = np.where(given >= 0, given, guessed.clip(1 - _SUREST, _SUREST))
    warnings = _warnings(phrases, logits, between, given[rows], len(images.class_names))
    for warning in warnings:
        _log.warning("data.concept_words: %s", warning)
    return replace(images, concepts=concepts), warnings


def score_with_words(images: ImageSet, source: ImageSet, phrases: Sequence[str], reader: Reader) -> np.ndarray:
    """[N, the source's concepts]: each phrase's probability from each image alone, and -1 in the other columns."""
    scores = np.full((len(images), len(source.concept_names)), -1, np.float32)
    if phrases:
        logits, rows = (
            _logits(images, phrases, reader),
            look_up(images.content_ids, source.content_ids, np.arange(len(source))),
        )
        for own, column in zip(logits.T, map(source.concept_names.index, phrases), strict=True):
            known = np.where(rows >= 0, source.concepts[rows, column], -1)
            scores[:, column] = probabilities(own, known).clip(1 - _SUREST, _SUREST)
    return scores


def _logits(images: ImageSet, phrases: Sequence[str], reader: Reader) -> np.ndarray:
    texts = F.normalize(reader.texts([*phrases, *_NEUTRAL], TEMPLATES).mean(1), dim=1)
    directions = texts[: len(phrases)] - _backgrounds(phrases, texts)
    return (reader.images(images) @ directions.T).double().numpy() * reader.scale


def _backgrounds(phrases: Sequence[str], texts: Tensor) -> Tensor:
    """What each phrase stands against: all `texts`, or its family. "red wings" alone would find any spread wings."""
    endings = np.array([phrase.split()[-1].casefold() for phrase in phrases])
    family = torch.tensor(endings[:, None] == endings).float()
    sizes = family.sum(1, keepdim=True)
    return torch.where(sizes >= _FEWEST_IN_A_FAMILY, family @ texts[: len(phrases)] / sizes, texts.mean(0))


def drawn_to_classes(logits: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores for all images from the `logits` of some `rows`, and the share of each phrase's variance between classes.

    The more a phrase goes by class, the more of what remains within a class is taken for the model's noise.
    """
    counts = np.bincount(labels[rows])
    means = np.zeros((len(counts), logits.shape[1]))
    np.add.at(means, labels[rows], logits / counts[labels[rows], None])
    residuals = logits - means[labels[rows]]
    within = np.square(residuals).sum(0) / max(1, len(rows) - np.count_nonzero(counts))
    between = (1 - within / (logits.var(0, ddof=1) + 1e-12)).clip(0, 1)
    scores = means[labels]
    scores[rows] += residuals * (1 - between) ** 2
    return scores, between


def probabilities(scores: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Splits one phrase's scores into two groups, and is as sure as these lie apart. `known` labels place the split."""
    if np.ptp(scores) < 1e-9:
        return np.full(len(scores), expit(_OFFSET))
    present = scores > _best_split(scores)
    low, high = scores[~present].mean(), scores[present].mean()
    within = np.square(scores - np.where(present, high, low)).mean() + 1e-3 * (high - low) ** 2
    middle, offset = (low + high) / 2, _OFFSET
    if {0, 1} <= set(known.tolist()) and scores[known == 1].mean() > scores[known == 0].mean():
        middle, offset = (scores[known == 1].mean() + scores[known == 0].mean()) / 2, 0
    return expit(_SLOPE * (high - low) / within * (scores - middle) + offset)


def _best_split(scores: np.ndarray) -> float:
    """Otsu's: the highest score of the lower group, where the groups' variance is least."""
    ordered, below = np.sort(scores - scores.mean()), np.arange(1, len(scores))
    return np.sort(scores)[(ordered.cumsum()[:-1] ** 2 / (below * below[::-1])).argmax()]


def _warnings(
    phrases: Sequence[str], logits: np.ndarray, between: np.ndarray, given: np.ndarray, classes: int
) -> list[str]:
    warnings, best = [], np.quantile(logits, max(0.97, 1 - 0.5 / classes), axis=0)
    standard = (logits - logits.mean(0)) / (logits.std(0) + 1e-12)
    earlier = np.tril(standard.T @ standard / len(logits), -1)
    for k, phrase in enumerate(phrases):
        known = given[:, k] >= 0
        if known.all():
            continue
        if best[k] < _LEAST_LOGIT:
            warnings.append(f"{phrase!r} separates nothing: it fits no image better than a vague phrase. Reword it.")
        elif between[k] < _LEAST_BETWEEN_CLASSES:
            warnings.append(f"{phrase!r} separates no class from another, so it cannot explain an answer.")
        elif earlier[k].max() > _MOST_CORRELATION:
            other, correlation = phrases[earlier[k].argmax()], earlier[k].max()
            warnings.append(f"{phrase!r} repeats {other!r}: their scores correlate by {correlation:.2f}. Keep one.")
        elif len(set(given[known, k])) == 2 and (auc := roc_auc_score(given[known, k], logits[known, k])) < _LEAST_AUC:
            warnings.append(f"{phrase!r} does not find what the table marks (AUC {auc:.2f}). Reword it.")
    return warnings
