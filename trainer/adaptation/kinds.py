"""Splits classes into the kinds that their concept labels tell apart, such as the species among "waterbird".

A target image that is labelled by its kind gets its class through its concepts. Whatever else tells the source's
classes apart, such as a background, does not tell their kinds apart, and so counts for little.
"""

from typing import NamedTuple

import numpy as np

from data_shards import ImageSet

BLOCK = 16384
"""The most target images that are labelled together, and about the most source images that are looked at."""
_FEWEST_IMAGES, _MOST_KINDS, _FEWEST_OF_A_KIND, _WIDEST_SPREAD = 5, 1000, 32, 0.15


class Kinds(NamedTuple):
    of_images: np.ndarray
    """int64 [N]"""
    classes: np.ndarray
    """int64 [kinds]"""
    concepts: np.ndarray
    """float32 [kinds, K]: what all of a kind's labelled images have in common, and -1 where they differ."""


def find_kinds(labels: np.ndarray, concepts: np.ndarray) -> Kinds:
    """Images of one class with the same concept labels are a kind. The rare ones of each class are one together.

    A text model's labels, which lie between 0 and 1, make no kinds. Where they are alike in one, it has their mean.
    """
    guessed, concepts = concepts, np.where((concepts == 0) | (concepts == 1), concepts, -1).astype(np.int8)
    rows = np.ascontiguousarray(np.column_stack([labels.astype(">u4")[:, None].view(np.int8), concepts]))
    _, patterns, counts = np.unique(rows.view(f"V{rows.shape[1]}")[:, 0], return_inverse=True, return_counts=True)
    common = counts >= _FEWEST_IMAGES
    if common.sum() > _MOST_KINDS or counts[common].sum() < len(labels) / 2:  # the labels describe single images
        common[:] = False
    _, first, kinds = np.unique(
        np.where(common[patterns], patterns, -1 - labels), return_index=True, return_inverse=True
    )
    present, absent = np.zeros((2, len(first), concepts.shape[1]), bool)
    for seen, value in ((present, 1), (absent, 0)):
        np.logical_or.at(seen, kinds, concepts == value)
    shared = np.where(present == absent, -1, present).astype(np.float32)
    for k in np.flatnonzero((guessed != concepts).any(0)):
        mean, square = (np.bincount(kinds, guessed[:, k] ** power) / np.bincount(kinds) for power in (1, 2))
        alike = ~present[:, k] & ~absent[:, k] & (square - mean**2 <= _WIDEST_SPREAD**2)
        shared[alike, k] = mean[alike]
    return Kinds(kinds, labels[first], shared)


def some_of_each(
    kinds: np.ndarray, ids: np.ndarray, most: int | None = None, fewest: int = _FEWEST_OF_A_KIND
) -> np.ndarray:
    """About `most` rows, with each kind in its share and at least `fewest` of it.

    They are chosen and ordered by `ids`, the images' hashes, so that the order of files and domains changes nothing.
    """
    most = BLOCK if most is None else most
    order, sizes = np.lexsort((ids, kinds)), np.bincount(kinds)
    places = np.arange(len(kinds)) - np.repeat(sizes.cumsum() - sizes, sizes)
    rows = order[places < np.maximum(fewest, sizes * most // len(kinds))[kinds[order]]]
    return rows[np.argsort(ids[rows], kind="stable")]


def fair_sample(images: ImageSet, most: int) -> ImageSet:
    """The same images however the set is ordered, and from each of its domains in their share."""
    return images.subset(np.argsort(images.content_ids, kind="stable")[:most])


def sample_size(classes: int) -> int:
    """How many images of a domain a finished model is judged by."""
    return max(2000, 20 * classes)


def blocks_of(target: ImageSet) -> list[np.ndarray]:
    """Equal, random parts of the target, by the images' hashes, so that the order of the files changes nothing."""
    return np.array_split(np.argsort(target.content_ids, kind="stable"), -(-len(target) // BLOCK))


def look_up(wanted: np.ndarray, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The value of the first equal id, or -1."""
    distinct, first = np.unique(ids, return_index=True)
    places = np.searchsorted(distinct, wanted).clip(max=len(distinct) - 1)
    return np.where(distinct[places] == wanted, values[first[places]], -1)
