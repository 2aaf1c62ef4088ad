"""A CSV or TSV table with a row for each image: its path, and perhaps its class and concepts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_shards.errors import DataError, log, some_of
from data_shards.image_files import is_image_name
from data_shards.names import loose
from data_shards.sources.labels import (
    CLASS_HEADINGS,
    OTHER_HEADINGS,
    PART_HEADINGS,
    PATH_HEADINGS,
    concept_value,
    distinct_rows,
    number_classes,
    read_concepts,
)
from data_shards.sources.listing import Listing
from data_shards.sources.paths import locate
from data_shards.sources.text import Table, heading, read_table

NOT_CONCEPTS = frozenset(map(heading, (*PATH_HEADINGS, *CLASS_HEADINGS, *PART_HEADINGS, *OTHER_HEADINGS)))


def read_image_table(file: Path, folders: Sequence[Path], part: str | None = None) -> Listing:
    """Reads a table whose images lie in one of `folders`. `part` keeps the rows of one split or domain."""
    table = _rows_of_part(_with_header(read_table(file, PATH_HEADINGS)), part)
    if (paths := path_column(table)) is None and (paths := table.column(["id", "name"])) is None:
        problem = f"no column holds image paths; there are {some_of(table.header)}"
        raise table.error(table.header_line, f"{problem}. Name that column 'path'")
    classes = table.column(CLASS_HEADINGS)
    unnamed = [i for i, name in enumerate(table.header) if i != paths and heading(name) not in NOT_CONCEPTS]
    columns = [i for i in unnamed if _looks_like_concept(table, i)]
    if unused := [table.header[i] for i in unnamed if i not in columns]:
        hint = "" if classes is not None else "; the images are unlabelled, as no column is named 'label' or 'class'"
        log.warning("%s: passing over the columns %s, which do not hold yes or no%s", file, some_of(unused), hint)

    for line, cells in table.rows:
        if not cells[paths]:
            raise table.error(line, f"nothing under {table.header[paths]!r}. Add the image's path, or remove the row")
    concepts = read_concepts(table, columns)
    if columns:
        log.info("%s: reading the columns %s as concepts", file, some_of(concepts.names))
    labels, class_names = number_classes(["" if classes is None else cells[classes] for _, cells in table.rows])
    folder, names = locate(file, [(line, cells[paths]) for line, cells in table.rows], folders)
    facts = [(label, values.tobytes()) for label, values in zip(labels.tolist(), concepts.values, strict=True)]
    kept = distinct_rows(file, [line for line, _ in table.rows], names, facts)
    concepts = replace(concepts, values=concepts.values[kept])
    return Listing.of_files(folder, [names[row] for row in kept], labels[kept], class_names, concepts)


def path_column(table: Table) -> int | None:
    """The column of image paths: by its heading where that agrees with its cells, else by its cells."""
    named = table.column(PATH_HEADINGS)
    if named is not None and is_yes_or_no(table, named):
        named = None
    by_cells = [i for i in range(len(table.header)) if any(is_image_name(cells[i]) for _, cells in table.rows[:20])]
    return named if named in by_cells or not by_cells else by_cells[0]


def is_yes_or_no(table: Table, column: int) -> bool:
    """Whether a column holds concept values only, and not just blanks."""
    values = {concept_value(cells[column]) for _, cells in table.rows}
    return None not in values and bool(values & {0, 1})


def _with_header(table: Table) -> Table:
    """Supplies the header of a bare `path,label` table, and refuses a table without rows."""
    if any(map(is_image_name, table.header)):
        if len(table.header) > 2 or not is_image_name(table.header[0]):
            raise table.error(table.header_line, "the header is missing. Add a first row like 'path,label,...'")
        header = ["path", "label"][: len(table.header)]
        return replace(table, header=header, rows=[(table.header_line, table.header), *table.rows])
    if not table.rows:
        raise DataError(f"{table.path} has a header but no rows. Add a row for each image.")
    return table


def _rows_of_part(table: Table, part: str | None) -> Table:
    columns = [column for name in PART_HEADINGS if (column := table.column([name])) is not None]
    parts = sorted({cells[column] for _, cells in table.rows for column in columns} - {""})
    if part is None:
        if len(parts) > len(columns):
            log.warning(
                "%s: using all of %s; to keep one, write %s:%s", table.path, some_of(parts), table.path, parts[0]
            )
        return table
    rows = [row for row in table.rows if any(loose(row[1][column]) == loose(part) for column in columns)]
    if not rows:
        found = f"It has {some_of(parts)}" if parts else "It needs a column named 'split' or 'domain'"
        raise DataError(f"{table.path} has no rows of the part {part!r}. {found}.")
    return replace(table, rows=rows)


def _looks_like_concept(table: Table, column: int) -> bool:
    """Whether half of the known cells are yes or no; the others are then mistakes to report."""
    values = [concept_value(cells[column]) for _, cells in table.rows]
    return values.count(0) + values.count(1) >= values.count(None)
