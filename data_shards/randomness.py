"""Random numbers that are a pure function of a key and a position.

A generator with state would have to be replayed to resume, and would tie a sample's numbers to the rank that
draws them. Hashing also gives the same numbers in every version of NumPy.
"""

import hashlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@lru_cache(maxsize=1024)
def _key_bits(key: tuple[int | str, ...]) -> np.uint64:
    text = "\0".join(map(str, key))
    return np.uint64(int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little"))


def _splitmix64(start: np.ndarray | np.uint64, counters: np.ndarray) -> np.ndarray:
    bits = start + (counters.astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def permutation(count: int, *key: int | str) -> np.ndarray:
    """The numbers below `count`, shuffled."""
    return np.argsort(_splitmix64(_key_bits(key), np.arange(count)))


@dataclass(frozen=True)
class Draws:
    """The random numbers of some samples. Each purpose has its own, so a new one never shifts the others."""

    key: tuple[int | str, ...]
    positions: np.ndarray

    def within(self, *key: str) -> "Draws":
        """Independent numbers for the same samples."""
        return Draws((*self.key, *key), self.positions)

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        """[samples, count] numbers in [0, 1), of 24 bits so that they stay below 1 as float32."""
        starts = _splitmix64(_key_bits((*self.key, purpose)), self.positions)
        return (_splitmix64(starts[:, None], np.arange(count)) >> np.uint64(40)) * 2.0**-24

    def between(self, purpose: str, low: float, high: float) -> np.ndarray:
        """One number for each sample."""
        return low + (high - low) * self.uniform(purpose, 1)[:, 0]

    def chance(self, purpose: str, probability: float) -> np.ndarray:
        """One coin flip for each sample."""
        return self.uniform(purpose, 1)[:, 0] < probability
