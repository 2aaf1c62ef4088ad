"""Matching the names of classes, concepts and files as people spell them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

BLANKS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})
"""What people and programs write for a value that they do not know."""
_GAPS = re.compile(r"[\s_]+")


def tidy(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters, and no outer spaces."""
    return unicodedata.normalize("NFC", name).strip()


def loose(name: str) -> str:
    """A name without its letter case, and with spaces and underscores alike. The classes A and a stay apart."""
    name = tidy(name)
    return name if len(name) == 1 else _GAPS.sub(" ", name.casefold())


def positions_of(wanted: Iterable[str], names: Sequence[str]) -> list[int]:
    """Where each wanted name is in `names`, or -1. A loose spelling counts if it fits only one name."""
    exact = {name: position for position, name in enumerate(names)}
    spellings = Counter(map(loose, names))
    similar = {loose(name): position for name, position in exact.items() if spellings[loose(name)] == 1}
    return [exact[name] if name in exact else similar.get(loose(name), -1) for name in wanted]


def union(groups: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Every name of several sets, in order of first appearance."""
    names: list[str] = []
    for group in groups:
        names += [name for name, position in zip(group, positions_of(group, names), strict=True) if position < 0]
    return tuple(names)


def in_natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Distinct names, sorted with 2 before 10."""

    def key(name: str) -> tuple[list[int | str], str]:
        pieces = re.split(r"([0-9]{1,18})", name.casefold())
        return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name

    return tuple(sorted(set(names), key=key))
