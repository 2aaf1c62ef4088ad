"""How the package speaks to its user: one error type and one logger."""

import importlib
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("data_shards")

HOW_TO_SKIP = "Mend them, or leave them out with --skip-broken (data.skip_broken in training)."


class DataError(ValueError):
    """A mistake in the user's data. The message names the file, the cause and the mend."""


class UnmatchedTableError(DataError):
    """A concept table by image that has no row for any image of a set, such as a source's table on a target."""


class UndecidedClassesError(DataError):
    """A table or list whose classes could be read in several ways. It can still be read without classes."""


class DamagedSetError(DataError):
    """Packed shards that are no longer as they were written."""


class OtherSetError(DataError):
    """A folder that holds the shards of other images, labels or options."""


class NoMemoryError(DataError):
    """An image that may well be sound did not fit in memory, so it is neither skipped nor called damaged."""

    def __init__(
        self, message: str = "memory ran out while decoding it. Allow more, use fewer workers, or shrink the image."
    ) -> None:
        super().__init__(message)


class BrokenImageError(Exception):
    """Why an image cannot be used. The caller knows which image it is."""


class WorkerDied(RuntimeError):
    """A data worker was killed, as when memory runs out."""


@contextmanager
def quietly() -> Iterator[None]:
    """For trying a reading that may not be the one used."""

    def nothing(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(nothing)
    try:
        yield
    finally:
        log.removeFilter(nothing)


def import_extra(module: str, extra: str, kind: str) -> Any:
    """The library that reads one kind of file."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise DataError(f"Reading {kind} needs an extra: pip install 'conceptshift[{extra}]'") from None


def some_of(names: Iterable[str], limit: int = 8) -> str:
    """The first few names, quoted, and how many more there are."""
    names = list(names)
    shown = ", ".join(repr(name) for name in names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def plain(text: str) -> str:
    """A user's text with its control characters spelt out, so that a terminal cannot act on them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
