"""Text files and tables as people save them. Every reader of lists and tables goes through here."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from data_shards.errors import DataError, some_of
from data_shards.names import tidy

MAX_TEXT_BYTES = 512 * 2**20
_DELIMITERS = ",;\t|"
_HEAD_ROWS = 60
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

Row = tuple[int, list[str]]
"""A line number and the cells that start on that line."""


def read_text(path: Path) -> str:
    """A UTF-8 or UTF-16 file, with or without a byte-order mark, with its line ends as `\\n`."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for a table. Split it.")
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if data.startswith(_SPREADSHEET_STARTS):
        raise DataError(f"{path} is a spreadsheet or an archive, not text. Save it as CSV UTF-8, or unpack it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a\0")


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped."""
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), start=1)
    return ((number, line) for number, line in lines if line and not line.startswith("# "))


def heading(cell: str) -> str:
    """A column's name, without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", cell.casefold())


@dataclass(frozen=True)
class Table:
    """Rows as wide as their header."""

    path: Path
    header_line: int
    header: list[str]
    rows: list[Row]

    def column(self, names: Collection[str]) -> int | None:
        """The column with the earliest of these headings."""
        headings = [heading(cell) for cell in self.header]
        for name in map(heading, names):
            if headings.count(name) > 1:
                raise self.error(self.header_line, f"two columns are named {name!r}. Rename or remove one")
            if name in headings:
                return headings.index(name)
        return None

    def required(self, *names: str) -> int:
        if (found := self.column(names)) is None:
            raise self.error(self.header_line, f"no column is named {names[0]!r}; there are {some_of(self.header)}")
        return found

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}.")


def read_table(path: Path, key_names: Collection[str]) -> Table:
    """A delimited table. Its header is the first row with one of `key_names`, or else the first full row."""
    text = read_text(path)
    keys = set(map(heading, key_names))
    delimiter = max(_DELIMITERS, key=lambda candidate: _fit(text, candidate, keys))
    rows = list(_rows(path, text, delimiter))
    if not rows:
        raise DataError(f"{path} is empty. It needs a header and a row for each image or class.")
    start = _header_row(rows[:_HEAD_ROWS], keys)
    header_line, header = rows[start]
    table = Table(path, header_line, header, [row for row in rows[start + 1 :] if row[1] != header])
    for line, cells in table.rows:
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            problem = f"{len(cells)} cells where the header on line {header_line} has {len(header)}"
            raise table.error(line, f"{problem}. Give every row all its cells, and quote any that holds {delimiter!r}")
        cells[:] = cells[: len(header)] + [""] * (len(header) - len(cells))
    return table


def _rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for record in reader:
            cells = [cell.strip() if cell.isascii() else tidy(cell) for cell in record]
            if any(cells) and not (cells[0].startswith("# ") and not any(cells[1:])):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Look there for a quote that is never closed.") from None


def _fit(text: str, delimiter: str, keys: set[str]) -> tuple[bool, int, int]:
    """Whether a delimiter reveals a known heading, how many rows it cuts alike, and into how many cells."""
    try:
        head = [cells for _, cells in itertools.islice(_rows(Path(), text[: 2**20], delimiter), _HEAD_ROWS)]
    except DataError:
        head = []
    widths = Counter(len(cells) for cells in head if len(cells) > 1)
    width, rows = widths.most_common(1)[0] if widths else (0, 0)
    return any(len(cells) > 1 and keys & set(map(heading, cells)) for cells in head), rows, width


def _header_row(head: list[Row], keys: set[str]) -> int:
    filled = [sum(map(bool, cells)) for _, cells in head]
    # A title may hold a key word too, but it is not as wide as the table. An index column has no heading.
    wide = [i for i, count in enumerate(filled) if count >= max(max(filled) - 1, min(2, max(filled)))]
    keyed = [i for i, (_, cells) in enumerate(head) if keys & set(map(heading, cells))]
    return next((i for i in keyed if i in wide), keyed[0] if keyed else wide[0])
