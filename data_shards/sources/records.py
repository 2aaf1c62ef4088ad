"""Cuts lines into cells: finds the delimiter and the header, and refuses a quote that swallows rows."""

import contextlib
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from data_shards.errors import DataError
from data_shards.file_search import is_image_name
from data_shards.names import tidy
from data_shards.sources.cells import concept_value, number
from data_shards.sources.headings import CLASS_HEADINGS, CLASS_NUMBER_HEADINGS, PATH_HEADINGS, heading, is_among
from data_shards.sources.rows import Row

HEAD_ROWS = 60
_ANY_CLASS_HEADINGS = (*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS)
_DELIMITERS = ",;\t|"
_WORD = re.compile(r'"[^"]*"|\S+')


def records(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """The rows that are not empty, with their cells stripped."""
    taken: list[str] = []
    exhausted = False

    def feed() -> Iterator[str]:
        nonlocal exhausted
        for text in lines:
            taken.append(text)
            yield text.strip() if delimiter == " " else text
        exhausted = True

    line = 1
    try:
        for record in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True):
            if exhausted or (len(taken) > 1 and _swallows_rows(taken, record, delimiter)):
                raise csv.Error
            cells = list(map(str.strip if len(taken) == 1 and taken[0].isascii() else tidy, record))
            if any(cells):
                yield line, cells
            line += len(taken)
            taken.clear()
    except csv.Error:
        raise DataError(
            f'{path}, line {line}: a cell opens a quote (") that is not closed in its row, or is far too long. '
            "Close the quote or remove it."
        ) from None


def _swallows_rows(lines: Sequence[str], record: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines holds rows, as when one stray quote closes another. It may hold prose."""
    rows_look_like_prose = delimiter + " " in lines[0].partition('"')[0]
    for text in (text for cell in record for text in cell.split("\n")[1:]):
        cells = [cell.strip() for cell in text.split(delimiter)]
        names_image = len(cells) >= min(2, len(record)) and any(map(is_image_name, cells))
        has_values = any(concept_value(cell) in (0, 1) for cell in cells)
        is_prose = delimiter + " " in text and not has_values and not rows_look_like_prose
        if names_image or (len(cells) >= len(record) > 1 and not is_prose):
            return True
    return False


def is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("# ") and not any(cells[1:])


def delimiter_of(head: Sequence[str], keys: set[str]) -> str:
    """The delimiter that suits a file's first lines."""
    if spaced_header(head):
        return " "
    return max(_DELIMITERS, key=lambda candidate: _fit(head, candidate, keys))


def _fit(lines: Sequence[str], delimiter: str, keys: set[str]) -> tuple[bool, int, int]:
    """Whether a delimiter reveals a known heading, how many rows it cuts alike, and into how many cells."""
    head = []
    with contextlib.suppress(DataError):  # the rows before a bad quote still tell
        for _, cells in islice(records(Path(), lines, delimiter), HEAD_ROWS):
            head.append(cells)
    widths = Counter(len(cells) for cells in head if len(cells) > 1 and not is_comment(cells))
    width, rows = widths.most_common(1)[0] if widths else (0, 0)
    return any(len(cells) > 1 and keys & set(map(heading, cells)) for cells in head), rows, width


def spaced_header(head: Sequence[str]) -> int | None:
    """The header's line, if the file has three or more columns with only spaces between them, as CelebA's has."""
    rows = [(line, text) for line, text in enumerate(head, start=1) if text.strip()][:HEAD_ROWS]
    words = [[word.strip('"') for word in _WORD.findall(text)] for _, text in rows]

    def has_only_values(row: list[str]) -> bool:
        return all(number(word) is not None or concept_value(word) is not None for word in row[1:])

    def is_data(row: list[str]) -> bool:
        return len(row) > 2 and (any(map(is_image_name, row)) or has_only_values(row))

    if not (start := next((i for i, row in enumerate(words) if is_data(row)), None)):
        return None
    header, body, width = words[start - 1], words[start:], len(words[start])
    if any(len(row) != width for row in body) or any(set(_DELIMITERS) & set(text) for _, text in rows[start - 1 :]):
        return None
    named = all(any(is_among(word, names) for word in header) for names in (PATH_HEADINGS, _ANY_CLASS_HEADINGS))
    if all(map(has_only_values, body)):
        fits = len(header) in (width - 1, width)
    else:  # R writes the rows' names before the paths, and no heading over them
        fits = named and (len(header) == width or (len(header) == width - 1 and not is_image_name(body[0][0])))
    return rows[start - 1][0] if fits and not any(map(is_image_name, header)) else None


def header_row(head: Sequence[Row], keys: set[str]) -> int:
    """The first row with a known heading, or else the first full row; never one below a row of data."""
    filled = [sum(map(bool, cells)) for _, cells in head]
    # A title may hold a key word too, but it is not as wide as the table. An index column has no heading.
    wide = [i for i, count in enumerate(filled) if count >= max(max(filled) - 1, min(2, max(filled)))]
    data = [i for i, (_, cells) in enumerate(head) if filled[i] > 1 and any(map(is_image_name, cells))]
    above_data = head[: data[0]] if data else head
    keyed = [i for i, (_, cells) in enumerate(above_data) if keys & set(map(heading, cells))]
    return next((i for i in keyed if i in wide), keyed[0] if keyed else min(wide[:1] + data[:1]))
