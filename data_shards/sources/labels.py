"""Reading class labels and concept values from cells, and refusing rows that contradict each other."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import cast

import numpy as np

from data_shards.errors import DataError, log, some_of
from data_shards.names import in_natural_order, loose
from data_shards.sources.listing import Concepts
from data_shards.sources.text import Table

PATH_HEADINGS = (
    *("path", "image path", "img path", "file path", "filename", "image filename", "img filename", "file"),
    *("image file", "image name", "image", "img", "photo", "image id"),
)
CLASS_HEADINGS = ("class name", "label name", "label", "class", "class label", "category", "labels", "y", "target")
PART_HEADINGS = ("split", "domain")
OTHER_HEADINGS = (
    *("", "id", "index", "unnamed 0", "row", "img id", "class id", "label id", "fold", "width", "height"),
    *("note", "notes", "comment", "comments", "description", "source", "url", "date"),
)

_UNKNOWN = {"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"}
_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "t", "present"), 1),
    **dict.fromkeys(("no", "n", "false", "f", "absent"), 0),
    **dict.fromkeys((*_UNKNOWN, "unknown"), -1),
}
_WHOLE_NUMBER = re.compile(r"\+?(-?[0-9]{1,18})(?:[.,]0+)?(?:[eE]\+00)?")


@lru_cache(maxsize=4096)
def whole_number(cell: str) -> int | None:
    """The integer in a cell, also when a spreadsheet wrote it as 3.0 or 3,0."""
    return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(cell)) else None


@lru_cache(maxsize=4096)
def concept_value(cell: str) -> int | None:
    """1 for present, 0 for absent, -1 for unknown, and None for anything else."""
    if cell.casefold() in _WORDS:
        return _WORDS[cell.casefold()]
    number = _number(cell)
    return int(number == 1) if number in (0, 1) else None


def is_prose(cell: str) -> bool:
    """Whether a cell is neither a concept value nor an attempt at one, such as 0.5 or a tick."""
    return len(cell) > 1 and concept_value(cell) is None and _number(cell) is None


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return None


def read_concepts(table: Table, columns: Sequence[int]) -> Concepts:
    """The concepts in these columns, named by their headings."""
    names = [table.header[column] for column in columns]
    if repeated := [name for name, count in Counter(map(loose, names)).items() if count > 1]:
        raise table.error(table.header_line, f"two columns are named {some_of(repeated)}. Rename or remove one")
    values = np.empty((len(table.rows), len(columns)), np.int8)
    for i, (line, cells) in enumerate(table.rows):
        row = [concept_value(cells[column]) for column in columns]
        if None in row:
            column = columns[row.index(None)]
            problem = f"{cells[column]!r} under {table.header[column]!r} is not a concept value"
            raise table.error(line, f"{problem}. Write 1 or yes, 0 or no, or nothing for unknown")
        values[i] = cast(list[int], row)
    return Concepts.named(names, values)


def number_classes(cells: Sequence[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and class names from a column. Spellings that differ only in case are one class; blank is unknown."""
    spelling: dict[str, str] = {}
    name_of = {}
    for cell, _ in Counter(cells).most_common():
        number = whole_number(cell)
        if cell.casefold() not in _UNKNOWN and number != -1:
            name = re.sub(r"[.,eE].*", "", cell) if number is not None else cell
            name_of[cell] = spelling.setdefault(loose(name) if number is None else str(number), name)
    class_names = in_natural_order(spelling.values())
    numbers = {name: number for number, name in enumerate(class_names)}
    return np.array([numbers[name_of[cell]] if cell in name_of else -1 for cell in cells], np.int64), class_names


def distinct_rows(file: Path, lines: Sequence[int], keys: Sequence[str], facts: Sequence[Hashable]) -> list[int]:
    """The first row of each key. A key that comes again with other facts is refused, naming both lines."""
    first: dict[str, int] = {}
    for row, key in enumerate(keys):
        if facts[earlier := first.setdefault(key, row)] != facts[row]:
            raise DataError(f"{file}, lines {lines[earlier]} and {lines[row]}: {key!r} has two labellings. Keep one.")
    if repeats := len(keys) - len(first):
        log.warning("%s: %d rows repeat an earlier one and count once", file, repeats)
    return list(first.values())
