"""A CSV or TSV table with a row for each image: its path, and perhaps its class and concepts."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from data_shards.errors import DataError, UndecidedClassesError, log, plain, some_of
from data_shards.file_search import is_image_name
from data_shards.layout import AUTOMATIC, Layout, flag
from data_shards.names import loose
from data_shards.sources.cells import Coding
from data_shards.sources.class_columns import class_columns, is_predictions, read_classes, unshielded
from data_shards.sources.concept_columns import concept_columns, is_yes_or_no, read_concept_columns
from data_shards.sources.copies import read_originals
from data_shards.sources.headings import (
    ADVICE_HEADINGS,
    CLASS_HEADINGS,
    NAMES_SHOWN,
    PART_HEADINGS,
    PATH_HEADINGS,
    is_id,
    matching,
)
from data_shards.sources.labels import is_first_row
from data_shards.sources.list_fields import folder_of
from data_shards.sources.listing import Listing
from data_shards.sources.paths import columns_naming_images, find_files, normal_path
from data_shards.sources.rows import Rows
from data_shards.sources.text import Table, read_table, some_lines

UNLABELLED_PARTS = ("unlabelled", "unlabeled")
_PROBED_ROWS = 20
_SHORT_NUMBER = re.compile(r"[0-9]{0,5}")
_ID_HEADINGS = ("id", "name", "image id")


def read_image_table(
    file: Path, folders: Sequence[Path], part: str | None = None, layout: Layout = AUTOMATIC
) -> Listing:
    """Reads a table whose images lie in one of `folders`. `part` keeps the rows of one split or domain."""
    reading = table_reading(file, folders, part, layout)
    log.info("%s", reading.account)
    return reading.listing


class Reading(NamedTuple):
    listing: Listing
    account: str
    """A line that says how the table was read."""
    is_one_hot: bool


def table_reading(file: Path, folders: Sequence[Path], part: str | None, layout: Layout) -> Reading:
    whole = _with_header(read_table(file, (*PATH_HEADINGS, *layout.names("image_column"))))
    asked_for = matching(whole.header, (*layout.names("label_column"), *layout.names("image_column")))
    advice = set(matching(whole.header, ADVICE_HEADINGS)) - set(asked_for)
    table = whole.without([*advice, *matching(whole.header, layout.names("ignore_columns"))])
    if part in UNLABELLED_PARTS and not _is_in_part(table, part).any():
        part, layout = None, replace(layout, label_column=())
    if is_predictions(whole):
        if layout.label_column != ():
            raise UndecidedClassesError(
                f"{file} holds a model's predictions, which are never read as labels. For its images alone, write "
                f"{file}:unlabelled; if you have checked every row, remove the column 'confidence'."
            )
        layout = replace(layout, concept_columns=())
    paths = _image_column(table, folders, layout)
    guesses = (unshielded(cell) for i in matching(whole.header, ADVICE_HEADINGS[:1]) for cell in set(whole.cells(i)))
    coding = Coding(layout.knowing({*guesses, *map(folder_of, table.cells(paths))}))
    # Columns are judged on all rows, so that every part of a table has the same concepts.
    classes = class_columns(table, paths, layout, coding)
    columns = concept_columns(table, {paths, *classes}, layout, coding)
    used = table.names([paths, *classes, *columns, *(table.columns(PART_HEADINGS) if part else ())])
    table = _rows_of_part(table, part)

    written = list(table.cells(paths))
    if "" in written:
        problem = f"nothing under {table.header[paths]!r}. Add the image's path, or remove the row"
        raise table.error(table.rows.lines[written.index("")], problem)
    concepts = read_concept_columns(table, columns, coding)
    labels, class_names = read_classes(table, classes, coding)
    folder, names = find_files(file, table.rows.lines, written, folders)
    del written
    kept = is_first_row(file, table.rows.lines, names, lambda row: (labels[row], concepts.values[row].tobytes()))
    kept_concepts = concepts if kept.all() else replace(concepts, values=concepts.values[kept])
    listing = Listing.of_files(folder, list(compress(names, kept)), labels[kept], class_names, kept_concepts)
    listing = replace(listing, originals=_originals(folder, names))

    one_hot = "the one-hot columns " * (len(classes) > 1)
    account = [
        f"images from {table.shown(paths)}, in {plain(str(folder))}",
        f"classes from {one_hot}{some_of(table.names(classes), NAMES_SHOWN)}" if classes else "no class column",
        f"concepts from {some_of(table.names(columns), NAMES_SHOWN)}" if columns else "no concept column",
        *([f"{len(table.rows):,} of {len(whole.rows):,} rows are of the part {part!r}"] if part else []),
        ignored_in(whole, used),
    ]
    return Reading(listing, f"{file}: {'; '.join(account)}", len(classes) > 1)


def _image_column(table: Table, folders: Sequence[Path], layout: Layout) -> int:
    """Where no cell ends like an image, the column whose cells are the names of images nearby."""
    named = path_column(table, layout)
    cells = {i: column.spread(_PROBED_ROWS) for i, column in enumerate(table.rows.columns)}
    if named is not None and (layout.image_column or any(map(is_image_name, cells[named]))):
        return named
    likeliest = table.column(_ID_HEADINGS) if named is None else named
    if likeliest is not None and columns_naming_images(table.path, {likeliest: cells[likeliest]}, folders):
        return likeliest
    # Row numbers, grades and coordinates would fit any files that are numbered.
    telling = {
        i: own for i, own in cells.items() if is_id(table.header[i]) or not all(map(_SHORT_NUMBER.fullmatch, own))
    }
    fitting = columns_naming_images(table.path, telling, folders)
    if len({tuple(cells[i]) for i in fitting}) > 1:
        raise _two_image_columns(table, fitting)
    if (found := fitting[0] if fitting else likeliest) is None:
        problem = f"no column holds image paths; there are {some_of(table.header)}"
        raise table.error(table.header_line, f"{problem}. Name that column 'path', or give {flag('image_column')}")
    return found


def _two_image_columns(table: Table, columns: Sequence[int]) -> DataError:
    return DataError(
        f"{table.path}: each of {some_of(table.names(columns))} could name the images. "
        f"Choose one, as in {flag('image_column', table.header[columns[0]])}."
    )


def _originals(folder: Path, names: Sequence[str]) -> dict[int, int]:
    inner = {name.partition("/")[0] for name in names if "_images/" in name}
    return {copy: original for name in inner for copy, original in read_originals(folder / name).items()}


def ignored_in(table: Table, used: Collection[str]) -> str:
    """Names the columns and lines that were not read."""
    names = [
        name or f"column {column + 1}"
        for column, name in enumerate(table.header)
        if name not in used and (name or any(table.cells(column)))
    ]
    parts = [some_of(names, NAMES_SHOWN), table.passed_over and f"{some_lines(table.passed_over)} (titles, comments)"]
    return f"ignored: {' and '.join(str(part) for part in parts if part) or 'nothing'}"


def table_headings(file: Path, layout: Layout) -> list[str]:
    """The columns' names, without reading the whole table."""
    keys = (*PATH_HEADINGS, *CLASS_HEADINGS, *layout.names("image_column"), *layout.names("label_column"))
    header = read_table(file, keys, most_rows=1).header
    return ["path", "label"] if any(map(is_image_name, header)) else header


def path_column(table: Table, layout: Layout = AUTOMATIC) -> int | None:
    """The column of image paths: by its heading where that agrees with its cells, else by its cells."""
    probes = [column.spread(_PROBED_ROWS) for column in table.rows.columns]
    if not (likely := matching(table.header, layout.names("image_column"))):
        by_cells = [i for i, cells in enumerate(probes) if any(map(is_image_name, cells))]
        by_cells = [i for i in by_cells if not any("://" in cell for cell in probes[i])] or by_cells
        named = [i for i in table.columns(PATH_HEADINGS) if not is_yes_or_no(table, i)]
        likely = [i for i in named if i in by_cells] or by_cells or named[:1]
    # A path and a file name of the same images are one reading.
    if len({tuple(PurePosixPath(normal_path(cell)).name for cell in probes[i]) for i in likely}) > 1:
        raise _two_image_columns(table, likely)
    return next(iter(likely), None)


def _with_header(table: Table) -> Table:
    """Supplies the header of a bare `path,label` table, and refuses a table without rows."""
    if any(map(is_image_name, table.header)):
        if len(table.header) > 2 or not is_image_name(table.header[0]):
            raise table.error(table.header_line, "the header is missing. Add a first row like 'path,label,...'")
        header = ["path", "label"][: len(table.header)]
        return replace(
            table, header=header, rows=Rows.of(chain([(table.header_line, table.header)], table.rows), len(header))
        )
    if not table.rows:
        raise DataError(f"{table.path} has a header but no rows. Add a row for each image.")
    return table


def _is_in_part(table: Table, part: str) -> np.ndarray:
    mask = np.zeros(len(table.rows), bool)
    for cells in map(table.cells, table.columns(PART_HEADINGS)):
        spellings = {cell for cell in set(cells) if loose(cell) == loose(part)}
        mask |= np.fromiter(map(spellings.__contains__, cells), bool)
    return mask


def _rows_of_part(table: Table, part: str | None) -> Table:
    columns = list(table.columns(PART_HEADINGS))
    parts = sorted({cell for column in columns for cell in table.cells(column).counts()} - {""})
    if part is None:
        if len(parts) > len(columns):
            log.warning(
                "%s: using all of %s; to keep one, write %s:%s", table.path, some_of(parts), table.path, plain(parts[0])
            )
        return table
    if not (mask := _is_in_part(table, part)).any():
        found = f"It has {some_of(parts)}" if parts else "It needs a column named 'split' or 'domain'"
        raise DataError(f"{table.path} has no rows of the part {part!r}. {found}.")
    return table.where(mask)
