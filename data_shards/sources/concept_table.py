"""Concept tables with a row for each class or each image, joined to a set by name."""

import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, UnmatchedTableError, log, some_of
from data_shards.layout import AUTOMATIC, Layout, flag
from data_shards.names import loose, positions_of
from data_shards.sources.cells import Coding, concept_value, whole_number
from data_shards.sources.class_columns import is_predictions
from data_shards.sources.concept_columns import concept_columns, is_yes_or_no, read_concept_columns
from data_shards.sources.headings import (
    CLASS_HEADINGS,
    CLASS_NUMBER_HEADINGS,
    NAMES_SHOWN,
    PATH_HEADINGS,
    SUBJECT_HEADINGS,
    is_bookkeeping,
    matching,
)
from data_shards.sources.labels import class_numbers, is_first_row
from data_shards.sources.listing import Concepts
from data_shards.sources.paths import normal_path, same_object
from data_shards.sources.tables import ignored_in, path_column
from data_shards.sources.text import Table, numbered_lines, read_table, some_lines

PREDICATE_MATRIX = "predicate-matrix-binary.txt"
_NO_ROW = -1


@dataclass(frozen=True)
class ConceptTable:
    """Concepts by the name of a class or of an image."""

    path: Path
    by_image: bool
    keys: list[str]
    lines: Sequence[int]
    concepts: Concepts

    def join(
        self, images: Iterable[tuple[str, str]], labels: np.ndarray, class_names: Sequence[str], quiet: bool = False
    ) -> Concepts:
        """The concepts of images, given as origin and name. An image without a row has only unknown ones."""
        rows = self._rows_of_images(list(images)) if self.by_image else self._rows_of_classes(labels, class_names)
        if (absent := int((rows == _NO_ROW).sum())) and not quiet:
            log.warning("%s has no row for %d of %d images; their concepts are unknown", self.path, absent, len(rows))
        spare = np.setdiff1d(np.arange(len(self.keys)), rows)
        if len(spare) and not quiet:
            example = f"{self.keys[spare[0]]!r} (line {self.lines[spare[0]]})"
            log.info("%s: %d rows fit no image of this set, such as %s", self.path, len(spare), example)
        with_unknown_row = np.pad(self.concepts.values, ((0, 1), (0, 0)), constant_values=-1)
        return replace(self.concepts, values=with_unknown_row[rows])

    def without_rows_of(self, images: Iterable[tuple[str, str]]) -> "ConceptTable":
        """The rows that are left for other images, which may well have the same names as these."""
        if not self.by_image:
            return self
        is_free = ~np.isin(np.arange(len(self.keys)), self._rows_of_images(list(images)))
        if not is_free.any():
            raise UnmatchedTableError(f"{self.path} has rows only for the source's images.")
        concepts = replace(self.concepts, values=self.concepts.values[is_free])
        keys, lines = list(compress(self.keys, is_free)), list(compress(self.lines, is_free))
        return replace(self, keys=keys, lines=lines, concepts=concepts)

    def _rows_of_classes(self, labels: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
        if not class_names:
            raise UnmatchedTableError(f"{self.path} gives concepts by class, but the images have no classes.")
        rows = positions_of(_class_keys(class_names), self.keys)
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
        keys = [same_object(loose(key), key) for key in self.keys]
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


def read_concept_table(path: Path, layout: Layout = AUTOMATIC) -> ConceptTable:
    """A table by image if a column holds paths, else by class. Its other columns are the concepts."""
    if path.name == PREDICATE_MATRIX:
        return _read_predicates(path)
    named = (*layout.names("image_column"), *layout.names("label_column"))
    whole = read_table(path, (*PATH_HEADINGS, *CLASS_HEADINGS, *named))
    if is_predictions(whole):
        raise DataError(f"{path} holds a model's predictions, which are never read as labels. Give the true concepts.")
    table, coding = whole.without(matching(whole.header, layout.names("ignore_columns"))), Coding(layout)
    empty = DataError(
        f"{path} holds no concepts. It needs a header like 'class,striped,round' and rows below it, with commas, "
        f"semicolons or tabs between the cells; {flag('concept_columns')} names other columns."
    )
    if len(table.header) < 2 or not table.rows:
        raise empty
    paths, classes = path_column(table, layout), matching(table.header, layout.names("label_column"))
    key = paths if paths is not None else classes[0] if len(classes) == 1 else _class_column(table)
    if not (is_named := np.fromiter(map(bool, table.cells(key)), bool)).all():
        lines_without = some_lines(np.asarray(table.rows.lines)[~is_named].tolist())
        if not is_named.any():
            raise DataError(f"{path}, {lines_without}: nothing under {table.shown(key)}. Name each class or image.")
        log.warning("%s: passing over %s, with nothing under %s", path, lines_without, table.shown(key))
        table = table.where(is_named)
    if not (columns := concept_columns(table, {key, *classes}, layout, coding, only_concepts=True)):
        raise empty
    if all(whole_number(name) == -1 or concept_value(name) is not None for name in table.names(columns)):
        raise table.error(table.header_line, "the header is missing. Add a first row like 'class,striped,round'")

    keys = list(table.cells(key))
    concepts = read_concept_columns(table, columns, coding)
    keys = _class_keys(keys) if paths is None else [same_object(normal_path(cell), cell) for cell in keys]
    kept = is_first_row(path, table.rows.lines, keys, lambda row: concepts.values[row].tobytes(), key_of=loose)
    log.info(
        "%s: concepts by %s, from %s, in place of the set's own: %s; %s",
        *(path, "class" if paths is None else "image", table.shown(key), some_of(concepts.names, NAMES_SHOWN)),
        ignored_in(whole, table.names([key, *columns])),
    )
    lines = array("q", compress(table.rows.lines, kept))
    kept_concepts = replace(concepts, values=concepts.values[kept])
    return ConceptTable(path, paths is not None, list(compress(keys, kept)), lines, kept_concepts)


def _read_predicates(path: Path) -> ConceptTable:
    """Animals with Attributes keeps a bare matrix, and the names of its rows and columns in two numbered lists."""
    classes, names = (
        [re.sub(r"^\d+\s+", "", line) for _, line in numbered_lines(path.with_name(name))]
        for name in ("classes.txt", "predicates.txt")
    )
    rows = {line: text.split() for line, text in numbered_lines(path)}
    for line, cells in rows.items():
        if len(cells) != len(names) or not set(cells) <= {"0", "1"}:
            raise DataError(f"{path}, line {line}: predicates.txt asks for {len(names)} values of 0 or 1. Mend it.")
    if len(rows) != len(classes):
        raise DataError(f"{path} has {len(rows)} rows, but classes.txt has {len(classes)}. Get a whole copy.")
    log.info("%s: concepts by class, named by classes.txt and predicates.txt", path)
    return ConceptTable(path, False, classes, list(rows), Concepts.named(names, np.array([*rows.values()], np.int8)))


def _class_column(table: Table) -> int:
    """The column with a known heading, or else the first that is not a row number."""
    # Beside the classes there may be a concept named "label", such as a bottle's.
    if named := sorted(table.columns(CLASS_HEADINGS), key=lambda column: is_yes_or_no(table, column)):
        return named[0]
    if is_yes_or_no(table, 0) and not is_bookkeeping(table.header[0]):
        others = table.columns((*CLASS_NUMBER_HEADINGS, *SUBJECT_HEADINGS))
        if (other := next((column for column in others if not is_yes_or_no(table, column)), None)) is not None:
            return other
    first_is_digits = all(map(str.isdigit, table.cells(0)))
    if is_yes_or_no(table, 0) and not first_is_digits:
        raise table.error(
            table.header_line,
            f"no column names a class or an image. Add one named 'class' or 'path', or give {flag('label_column')}",
        )
    second_is_text = all(whole_number(cell) is None for cell in table.cells(1)) and not is_yes_or_no(table, 1)
    return int(is_bookkeeping(table.header[0]) and first_is_digits and second_is_text)


def _class_keys(names: Sequence[str]) -> list[str]:
    """A spreadsheet turns the class 007 into 7 or 7.0."""
    numbers = class_numbers(names)
    return [str(numbers.get(name, name)) for name in names]
