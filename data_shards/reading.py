"""Reads sources before anything is packed, and says what they hold."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, plain, some_of
from data_shards.layout import AUTOMATIC, COLUMN_SETTINGS, EACH_VALUE, Layout, flag
from data_shards.sources.cells import Coding
from data_shards.sources.download import shown
from data_shards.sources.headings import NAMES_SHOWN, matching
from data_shards.sources.listing import Listing, Source
from data_shards.sources.resolve import resolve
from data_shards.sources.tables import table_headings
from data_shards.turns import heard_from_other_rank

Specs = str | Path | Sequence[str | Path]


def resolve_all(spec: Specs, root: Path | None, layout: Layout = AUTOMATIC) -> list[Source]:
    """The sources that one or several specs name. Nothing is read yet."""
    specs = [str(one) for one in ([spec] if isinstance(spec, str | Path) else spec)]
    if not specs:
        raise DataError("No data was named. Give a folder, a list, a table, shards or a named set.")
    root = None if root is None else Path(root).expanduser()
    return [
        replace(resolve(one, root, layout), title=shown(one) if re.match(r"(?i)https?://", one) else one)
        for one in specs
    ]


def check_layout(layout: Layout, sources: Sequence[Source], concepts: Path | None) -> None:
    """Refuses a column that no table has. One that only some have is fine: a target often lacks the class column."""
    if not layout.given():
        return
    Coding(layout)
    headings = [name for source in sources if source.headings for name in source.headings()]
    headings += table_headings(Path(concepts), layout) if concepts else []
    if not headings:
        log.warning("No table or list is read, so this has no effect: %s", ", ".join(map(flag, layout.given())))
        return
    for setting in COLUMN_SETTINGS:
        for name in layout.names(setting):
            if not matching(headings, [name, name.removesuffix(EACH_VALUE)]):
                columns = some_of(filter(None, dict.fromkeys(headings)), NAMES_SHOWN)
                raise DataError(f"{flag(setting)}: no column is named {name!r}. Choose from {columns}.")


def read_ahead(source: Source) -> Source:
    """The source, read now and announced. One that the cache can answer for is announced once it is open."""
    if not source.packed and (state := heard_from_other_rank(source.identity)):
        return replace(source, state=state)
    if not is_read_ahead(source):
        return source
    listing = read_aloud(source)
    return replace(source, read=lambda: listing)


def read_aloud(source: Source) -> Listing:
    listing = source.read()
    announce(source.title, listing.labels, listing.class_names, listing.concepts.names)
    return listing


def is_read_ahead(source: Source) -> bool:
    return not (source.files or source.packed or source.state)


def announce(title: str, labels: np.ndarray, class_names: Sequence[str], concept_names: Sequence[str]) -> None:
    """Says in one line what a set holds."""
    unlabelled = int((labels < 0).sum()) if class_names else 0
    parts = [
        f"images: {len(labels):,}" + (f" ({unlabelled:,} without a class)" if unlabelled else ""),
        f"classes: {some_of(class_names) or 'none'}",
        f"concepts: {some_of(concept_names, NAMES_SHOWN) or 'none of its own'}",
    ]
    log.info("%s has %s", plain(title), "; ".join(parts))
