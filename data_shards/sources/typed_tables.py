"""Tables that are not delimited text: Excel workbooks, Parquet and JSON lines. Their cells become text."""

import json
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from data_shards.errors import DataError, import_extra, some_of
from data_shards.names import tidy
from data_shards.sources.headings import heading
from data_shards.sources.records import HEAD_ROWS
from data_shards.sources.rows import Row

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_WORKBOOK_BYTES = 128 * 2**20


def cell_text(value: object) -> str:
    """Empty for nothing, and for a list or the like."""
    return "" if value is None or isinstance(value, list | dict | bytes) else tidy(str(value).replace("\0", ""))


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:  # the formats' libraries raise errors of many types on damaged files
        raise DataError(f"Cannot read {path} as {kind} ({' '.join(str(error).split())}). Get a whole copy.") from None


def workbook_rows(path: Path, keys: set[str]) -> list[Row]:
    """The rows of the one sheet that is filled, or else of the one that has a heading among `keys`."""
    openpyxl = import_extra("openpyxl", "excel", "an Excel workbook")
    with reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):  # of styles that it lacks
        with zipfile.ZipFile(path) as archive:
            if (
                sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml"))
                > MAX_WORKBOOK_BYTES
            ):
                raise DataError(f"{path} unpacks to over {MAX_WORKBOOK_BYTES // 2**20} MiB. Save it as CSV UTF-8.")
        visible = [one for one in openpyxl.load_workbook(path, data_only=True) if one.sheet_state == "visible"]
        sheets = {sheet.title: rows for sheet in visible if (rows := _sheet_rows(sheet))}
    headed = [
        title
        for title, rows in sheets.items()
        if any(sum(map(bool, cells)) > 1 and keys & set(map(heading, cells)) for _, cells in rows[:HEAD_ROWS])
    ]
    if len(likely := headed or list(sheets)) > 1:
        raise DataError(f"{path}: each of the sheets {some_of(likely)} could be the table. Hide or remove the others.")
    return sheets[likely[0]] if likely else []


def _sheet_rows(sheet: Any) -> list[Row]:
    for merged in list(sheet.merged_cells.ranges):  # a cell that spans rows speaks for each of them
        sheet.unmerge_cells(merged.coord)
        for row in range(merged.min_row + 1, merged.max_row + 1) if merged.min_col == merged.max_col else ():
            sheet.cell(row, merged.min_col, sheet.cell(merged.min_row, merged.min_col).value)
    rows = ((line, list(map(cell_text, values))) for line, values in enumerate(sheet.values, start=1))
    return [row for row in rows if any(row[1])]


def json_rows(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    """A header of all the keys, then a row for each line's object."""
    objects = {}
    for line, text in enumerate(lines, start=1):
        try:
            objects[line] = {key: cell_text(value) for key, value in json.loads(text.strip() or "{}").items()}
        except (ValueError, AttributeError, RecursionError):
            raise DataError(f"{path}, line {line}: not a JSON object. Mend or remove the line.") from None
    if header := list(dict.fromkeys(key for fields in objects.values() for key in fields)):
        yield 1, header
    yield from ((line, [fields.get(key, "") for key in header]) for line, fields in objects.items() if fields)


class _ArrowFile:
    """A file of Hugging Face's `save_to_disk`, with what is used of pyarrow's `ParquetFile`."""

    def __init__(self, path: Path) -> None:
        arrow = import_extra("pyarrow", "parquet", "a saved data set")
        self._open = lambda: arrow.ipc.open_stream(arrow.memory_map(str(path)))
        self.schema_arrow = self._open().schema

    def iter_batches(self, batch_size: int = 2**16, *, columns: list[str]) -> Iterator[Any]:
        for batch in self._open():
            yield from (batch.select(columns).slice(start, batch_size) for start in range(0, len(batch), batch_size))


def open_parquet(path: Path) -> Any:
    with reading(path, "Parquet"):
        if path.suffix == ".arrow":
            return _ArrowFile(path)
        return import_extra("pyarrow.parquet", "parquet", "Parquet").ParquetFile(path)


def class_labels(path: Path) -> dict[str, list[str]]:
    """The names that Hugging Face's schema gives to the numbers in a column."""
    with reading(path, "Parquet"):
        metadata = open_parquet(path).schema_arrow.metadata or {}
        features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        labels = {name: one["names"] for name, one in features.items() if isinstance(one, dict) and "names" in one}
        return {column: list(map(cell_text, names)) for column, names in labels.items()}


def parquet_rows(path: Path) -> Iterator[Row]:
    """A header of the columns of plain values, then every row, counted from 1."""
    file, names = open_parquet(path), class_labels(path)
    header = [
        field.name for field in file.schema_arrow if not field.type.num_fields and "binary" not in str(field.type)
    ]
    yield 1, header
    with reading(path, "Parquet"):
        records = (record for batch in file.iter_batches(columns=header) for record in batch.to_pylist())
        for line, record in enumerate(records, start=1):
            for column in names.keys() & record.keys():
                record[column] = names[column][record[column]] if record[column] not in (None, -1) else None
            yield line, list(map(cell_text, record.values()))
