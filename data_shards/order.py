"""Which image comes at which position of an endless stream."""

from functools import lru_cache

import numpy as np

from data_shards.randomness import Draws, permutation

BLOCK = 256
WINDOW_BLOCKS = 64


def step_positions(step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> np.ndarray:
    """Where in the stream a rank's share of a step's global batch lies."""
    return step * batch_size + np.arange(rank, batch_size, world_size)


def rows_at(positions: np.ndarray, count: int, seed: int, stream: str) -> np.ndarray:
    """The rows of a set of `count` images at these positions. Each pass holds every row once."""
    passes, offsets = np.divmod(positions, count)
    rows = np.empty_like(positions)
    # A set of a few images makes many passes a step, which must not push a large set's order out of the cache.
    order_of = _kept_pass_order if count > BLOCK else _pass_order
    for number in np.unique(passes).tolist():
        chosen = passes == number
        rows[chosen] = order_of(count, seed, stream, number)[offsets[chosen]]
    return rows


class BalancedOrder:
    """Draws a class and then one of its images, so that every class comes equally often. It has no passes."""

    def __init__(self, labels: np.ndarray) -> None:
        self._by_class = np.argsort(labels, kind="stable")
        _, self._starts, self._counts = np.unique(labels[self._by_class], return_index=True, return_counts=True)

    def rows_at(self, positions: np.ndarray, seed: int, stream: str) -> np.ndarray:
        of_class, of_image = Draws((seed, stream), positions).uniform("balanced", 2).T
        classes = (of_class * len(self._counts)).astype(np.int64)
        return self._by_class[self._starts[classes] + (of_image * self._counts[classes]).astype(np.int64)]


def _pass_order(count: int, seed: int, stream: str, number: int) -> np.ndarray:
    """Shuffles blocks of neighbouring rows, then the rows within each window of blocks.

    A window is a few long runs of the shards, so a set that outgrows the page cache is still read nearly in
    sequence. Packing has already shuffled the rows, so neighbours have nothing in common.
    """
    blocks = permutation(-(-count // BLOCK), seed, stream, number, "blocks")
    rows = (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()
    rows = rows[rows < count]
    windows = np.array_split(rows, -(-count // (BLOCK * WINDOW_BLOCKS)))
    return np.concatenate(
        [window[permutation(len(window), seed, stream, number, i)] for i, window in enumerate(windows)]
    )


_kept_pass_order = lru_cache(maxsize=8)(_pass_order)
