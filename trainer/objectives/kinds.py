"""Splits classes into the kinds that their concept labels tell apart, such as the species among "waterbird".

A target image that is labelled by its kind gets its class through its concepts. Whatever else tells the source's
classes apart, such as a background, does not tell their kinds apart, and so counts for little.
"""

from typing import NamedTuple

import numpy as np

_FEWEST_IMAGES, _MOST_KINDS = 5, 1000


class Kinds(NamedTuple):
    of_images: np.ndarray
    """int64 [N]"""
    classes: np.ndarray
    """int64 [kinds]"""
    concepts: np.ndarray
    """int8 [kinds, K]: what all of a kind's labelled images have in common, and -1 where they differ."""


def find_kinds(labels: np.ndarray, concepts: np.ndarray) -> Kinds:
    """Images of one class with the same concept labels are a kind. The rare ones of each class are one together."""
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
    return Kinds(kinds, labels[first], np.where(present == absent, -1, present).astype(np.int8))
