"""Concept tables with a row for each class or each image, joined to a set by name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, UnmatchedTableError, log, some_of
from data_shards.names import loose, positions_of
from data_shards.sources.labels import (
    CLASS_HEADINGS,
    PATH_HEADINGS,
    distinct_rows,
    is_prose,
    read_concepts,
    whole_number,
)
from data_shards.sources.listing import Concepts
from data_shards.sources.paths import normal_path
from data_shards.sources.tables import NOT_CONCEPTS, is_yes_or_no, path_column
from data_shards.sources.text import Table, heading, read_table

_NO_ROW = -1


@dataclass(frozen=True)
class ConceptTable:
    """Concepts by the name of a class or of an image."""

    path: Path
    by_image: bool
    keys: list[str]
    lines: list[int]
    concepts: Concepts

    def join(
        self, images: Iterable[tuple[str, str]], labels: np.ndarray, class_names: Sequence[str], quiet: bool = False
    ) -> Concepts:
        """The concepts of images, given as origin and name. An image without a row has only unknown ones."""
        rows = self._rows_of_images(list(images)) if self.by_image else self._rows_of_classes(labels, class_names)
        if (absent := int((rows == _NO_ROW).sum())) and not quiet:
            log.warning("%s has no row for %d of %d images; their concepts are unknown", self.path, absent, len(rows))
        with_unknown_row = np.pad(self.concepts.values, ((0, 1), (0, 0)), constant_values=-1)
        return replace(self.concepts, values=with_unknown_row[rows])

    def _rows_of_classes(self, labels: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
        if not class_names:
            raise UnmatchedTableError(f"{self.path} gives concepts by class, but the images have no classes.")
        rows = positions_of(map(_class_key, class_names), self.keys)
        used = set(np.unique(labels).tolist())
        if absent := [name for label, name in enumerate(class_names) if rows[label] < 0 and label in used]:
            spare = [f"{key} (line {self.lines[row]})" for row, key in enumerate(self.keys) if row not in rows]
            raise DataError(
                f"{self.path} has no row for the classes {some_of(absent)}. "
                + (f"Rows that fit no class: {some_of(spare)}. " if spare else "")
                + "Name the rows as the classes are named; a row's cells may stay empty."
            )
        return np.array([*rows, _NO_ROW])[labels]

    def _rows_of_images(self, images: list[tuple[str, str]]) -> np.ndarray:
        paths = [loose(f"{origin}/{name}") for origin, name in images]
        keys = [loose(key) for key in self.keys]
        rows = self._match_endings(paths, keys)
        if (rows == _NO_ROW).all():  # such as ids without ".jpg"
            rows = self._match_endings([path.rpartition(".")[0] for path in paths], keys)
        if (rows == _NO_ROW).all():
            raise UnmatchedTableError(
                f"{self.path} has no row for any of the images. It has names like {self.keys[0]!r} "
                f"(line {self.lines[0]}); the images have names like {images[0][1]!r}. Write them that way."
            )
        first: dict[int, tuple[str, str]] = {}
        for row, image in zip(rows.tolist(), images, strict=True):
            if row != _NO_ROW and first.setdefault(row, image) != image:
                problem = f"{self.keys[row]!r} fits both {'/'.join(first[row])!r} and {'/'.join(image)!r}"
                raise DataError(f"{self.path}, line {self.lines[row]}: {problem}. Write more of its path.")
        return rows

    def _match_endings(self, paths: list[str], keys: list[str]) -> np.ndarray:
        """For each path, the row whose key is its longest ending, or else the one row whose key ends with it."""
        row_of = {key: row for row, key in enumerate(keys)}
        longer: dict[str, list[int]] = {}
        for depth in {path.count("/") + 1 for path in paths}:
            for row, key in enumerate(keys):
                if key.count("/") >= depth:
                    longer.setdefault("/".join(key.split("/")[-depth:]), []).append(row)
        rows = np.full(len(paths), _NO_ROW)
        for i, path in enumerate(paths):
            if len(longer.get(path, ())) == 1:
                rows[i] = longer[path][0]
            while path and rows[i] == _NO_ROW:
                rows[i], path = row_of.get(path, _NO_ROW), path.partition("/")[2]
        return rows


def read_concept_table(path: Path) -> ConceptTable:
    """A table by image if a column holds paths, else by class. Its other columns are the concepts."""
    table = read_table(path, (*PATH_HEADINGS, *CLASS_HEADINGS))
    paths = path_column(table)
    key = paths if paths is not None else _class_column(table)
    others = [i for i in range(len(table.header)) if i != key]
    columns = [i for i in others if heading(table.header[i]) not in NOT_CONCEPTS and not _holds_remarks(table, i)]
    if unused := [table.header[i] for i in others if i not in columns and table.header[i]]:
        log.info("%s: the columns %s are not read as concepts", path, some_of(unused))
    if not columns or not table.rows:
        raise DataError(f"{path} holds no concepts. It needs a header like 'class,striped,round' and rows below it.")
    if all(whole_number(table.header[column]) in (0, 1) for column in columns):
        raise table.error(table.header_line, "the header is missing. Add a first row like 'class,striped,round'")
    for line, cells in table.rows:
        if not cells[key]:
            raise table.error(line, "the row names no class or image. Add the name, or remove the row")

    concepts = read_concepts(table, columns)
    keys = [(_class_key if paths is None else normal_path)(cells[key]) for _, cells in table.rows]
    lines = [line for line, _ in table.rows]
    kept = distinct_rows(path, lines, list(map(loose, keys)), [values.tobytes() for values in concepts.values])
    concepts = replace(concepts, values=concepts.values[kept])
    return ConceptTable(path, paths is not None, [keys[row] for row in kept], [lines[row] for row in kept], concepts)


def _class_column(table: Table) -> int:
    """The column with a known heading, or else the first that is not a row number."""
    if (named := table.column(CLASS_HEADINGS)) is not None:
        return named
    if is_yes_or_no(table, 0) and not all(cells[0].isdigit() for _, cells in table.rows):
        raise table.error(table.header_line, "no column names a class or an image. Add one named 'class' or 'path'")
    first_is_index = heading(table.header[0]) in NOT_CONCEPTS and all(cells[0].isdigit() for _, cells in table.rows)
    second_is_text = len(table.header) > 1 and all(whole_number(cells[1]) is None for _, cells in table.rows)
    return int(first_is_index and second_is_text)


def _holds_remarks(table: Table, column: int) -> bool:
    filled = [cells[column] for _, cells in table.rows if cells[column]]
    return bool(filled) and all(map(is_prose, filled))


def _class_key(name: str) -> str:
    """A spreadsheet turns the class 007 into 7 or 7.0."""
    return name if (number := whole_number(name)) is None else str(number)
