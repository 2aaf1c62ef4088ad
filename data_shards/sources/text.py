"""Text files and tables as people save them. Every reader of lists and tables goes through here."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, some_of
from data_shards.file_search import is_image_name
from data_shards.sources.headings import heading
from data_shards.sources.records import HEAD_ROWS, delimiter_of, header_row, is_comment, records, spaced_header
from data_shards.sources.rows import Column, Row, Rows
from data_shards.sources.typed_tables import WORKBOOK_SUFFIXES, json_rows, parquet_rows, workbook_rows

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".jsonl", ".parquet", *WORKBOOK_SUFFIXES)
MAX_TEXT_BYTES = 512 * 2**20
MAX_LINE_LENGTH = 2**22
_HEAD_LINES = 300
_SPREADSHEET_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 or UTF-16 file, with or without a byte-order mark, with their ends as `\\n`."""
    number = 0
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise DataError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB for a table. Split it.")
        with path.open("rb") as raw:
            start = raw.read(4)
        if start in _SPREADSHEET_STARTS:
            raise DataError(f"{path} is a spreadsheet or an archive, not text. Save it as .xlsx or as CSV UTF-8.")
        with path.open(encoding=json.detect_encoding(start)) as file:
            for number, line in enumerate(file, start=1):
                line = line.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
                if len(line) > MAX_LINE_LENGTH:
                    raise DataError(f"{path}, line {number}: far too long for a row. Save the file again as CSV UTF-8.")
                yield line
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        number += error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {number}: not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from None


def read_text(path: Path) -> str:
    """All of `read_lines`."""
    return "".join(read_lines(path))


def first_lines(path: Path) -> list[str]:
    """Enough of a file to tell its layout."""
    return list(islice(read_lines(path), _HEAD_LINES))


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, stripped."""
    lines = enumerate(map(str.strip, read_lines(path)), start=1)
    return ((number, line) for number, line in lines if line and not line.startswith("# "))


def some_lines(lines: Sequence[int]) -> str:
    """Line numbers, for a message."""
    more = f" and {len(lines) - 5:,} more" if len(lines) > 5 else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:5]))}{more}"


@dataclass(frozen=True)
class Table:
    """Rows as wide as their header."""

    path: Path
    header_line: int
    header: list[str]
    rows: Rows
    passed_over: Sequence[int] = ()
    """The lines of titles, comments and repeated headers."""

    def cells(self, column: int) -> Column:
        return self.rows.columns[column]

    def names(self, columns: Iterable[int]) -> list[str]:
        return [self.header[column] for column in columns]

    def shown(self, column: int) -> str:
        """What to call a column in a message."""
        return repr(self.header[column]) if self.header[column] else f"column {column + 1}"

    def column(self, names: Collection[str]) -> int | None:
        """The column with the earliest of these headings."""
        return next(self.columns(names), None)

    def columns(self, names: Collection[str]) -> Iterator[int]:
        """The columns with these headings, in the order of `names`."""
        headings = [heading(cell) for cell in self.header]
        for name in dict.fromkeys(map(heading, names)):
            if headings.count(name) > 1:
                raise self.error(self.header_line, f"two columns are named {name!r}. Rename or remove one")
            if name in headings:
                yield headings.index(name)

    def required(self, *names: str) -> int:
        if (found := self.column(names)) is None:
            raise self.error(self.header_line, f"no column is named {names[0]!r}; there are {some_of(self.header)}")
        return found

    def without(self, columns: Collection[int]) -> "Table":
        kept = [column for column in range(len(self.header)) if column not in columns]
        return replace(self, header=self.names(kept), rows=Rows(self.rows.lines, list(map(self.cells, kept))))

    def where(self, mask: np.ndarray) -> "Table":
        return replace(self, rows=self.rows.where(mask))

    def error(self, line: int, problem: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {problem}.")


def read_table(path: Path, key_names: Collection[str], most_rows: int | None = None) -> Table:
    """A table of any kind. Its header is the first row with one of `key_names`, or else the first full row."""
    keys = set(map(heading, key_names))
    all_rows, spaced = _rows(path, keys)
    passed_over: list[int] = []

    def uncommented() -> Iterator[Row]:
        for line, cells in all_rows:
            if is_comment(cells):
                passed_over.append(line)
            else:
                yield line, cells

    rows = uncommented()
    if not (head := list(islice(rows, HEAD_ROWS))):
        raise DataError(f"{path} is empty. It needs a header and a row for each image or class.")
    start = next(i for i, row in enumerate(head) if row[0] == spaced) if spaced else header_row(head, keys)
    passed_over += [line for line, _ in head[:start]]
    (header_line, written), first_rows = head[start], head[start + 1 :]
    header = ["", *written] if _lacks_first_heading(written, first_rows, keys) else written
    width = len(header)

    def body() -> Iterator[Row]:
        for line, cells in chain(first_rows, rows):
            if cells == written:
                passed_over.append(line)
            elif len(cells) == width:
                yield line, cells
            elif any(cells[width:]) or any(header[len(cells) :]):
                raise DataError(
                    f"{path}, line {line}: {len(cells)} cells where the header on line {header_line} has {width}. "
                    "Give every row all its cells, and quote any that holds the mark between them."
                )
            else:
                yield line, cells[:width] + [""] * (width - len(cells))

    return Table(path, header_line, header, Rows.of(islice(body(), most_rows), width), sorted(passed_over))


def _rows(path: Path, keys: set[str]) -> tuple[Iterable[Row], int | None]:
    """The rows that are not empty, and the header's line if only spaces part the cells."""
    if (suffix := path.suffix.lower()) in WORKBOOK_SUFFIXES:
        return workbook_rows(path, keys), None
    if suffix == ".parquet":
        return (row for row in parquet_rows(path) if any(row[1])), None
    if suffix == ".jsonl":
        return json_rows(path, read_lines(path)), None
    start = first_lines(path)
    return records(path, read_lines(path), delimiter_of(start, keys)), spaced_header(start)


def _lacks_first_heading(header: list[str], rows: Sequence[Row], keys: set[str]) -> bool:
    """R and CelebA write no heading over the rows' names."""
    if any(map(is_image_name, header)) or any(len(cells) != len(header) + 1 or not cells[-1] for _, cells in rows):
        return False
    if rows and heading(header[0]) in keys:  # then only paths under it show that the headings are one place off
        return all(is_image_name(cells[1]) and not is_image_name(cells[0]) for _, cells in rows)
    return bool(rows)
