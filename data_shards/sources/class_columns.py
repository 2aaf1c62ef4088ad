"""Which of a table's columns give the classes: one column of names or numbers, or several one-hot columns."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from data_shards.errors import UndecidedClassesError, log, some_of
from data_shards.file_search import is_image_name
from data_shards.layout import EACH_VALUE, Layout, flag
from data_shards.names import in_natural_order
from data_shards.sources.cells import INVALID, PRESENT, Coding, number, whole_number
from data_shards.sources.concept_columns import holds_concept, is_yes_or_no
from data_shards.sources.headings import (
    CIRCUMSTANCE_HEADINGS,
    CLASS_HEADINGS,
    CLASS_NUMBER_HEADINGS,
    SUBJECT_HEADINGS,
    VAGUE_CLASS_HEADINGS,
    heading,
    is_among,
    is_bookkeeping,
    matching,
)
from data_shards.sources.labels import check_distinct_names, concept_values, is_class, number_classes, same_classes
from data_shards.sources.text import Table

_NEARLY_ALL = 0.9
# The apostrophe by which our own tables keep a spreadsheet from running a class such as +ve as a formula.
_SHIELDED = re.compile(r"^'(?=[=+@-])")
_COMPUTED = re.compile(r"[01]?[.,][0-9]{4,}%?|[0-9]{1,3}[.,][0-9]{2,}%")
_NO_CLASS_HEADINGS = ("unlabeled", "unlabelled")


def class_columns(table: Table, paths: int, layout: Layout, coding: Coding) -> list[int]:
    """No column, one, or several that are one-hot. Where the table allows two readings, it is refused."""
    named = [column for column in matching(table.header, layout.names("label_column")) if column != paths]
    if named or layout.label_column == ():
        return named
    concepts = [name.removesuffix(EACH_VALUE) for name in layout.names("concept_columns") if name != "*"]
    taken = {paths, *matching(table.header, concepts)}
    may_be_one_hot = not layout.label_column and "*" not in layout.names("concept_columns")
    if may_be_one_hot and (one_hot := _one_hot_whatever_their_names(table, taken, coding)):
        return one_hot
    if table.column(["x"]) not in (None, paths):
        taken.update(table.columns(["y"]))  # a coordinate
    for names in ((*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS), SUBJECT_HEADINGS):
        if found := [i for i in table.columns(names) if i not in taken and _known_values(table, i, coding)]:
            _check_agree(table, found)
            return found[:1]
    if layout.label_column:  # the column is another table's, and this one is unlabelled
        return []
    free = [i for i, name in enumerate(table.header) if i not in taken and not is_bookkeeping(name)]
    if may_be_one_hot and (one_hot := _one_hot_columns(table, free, coding)):
        return one_hot
    if likely := table.names(i for i in free if _could_be_classes(table, i, coding)):
        raise UndecidedClassesError(
            f"{table.path}: no column is named 'label' or 'class', but {some_of(likely)} could hold classes. "
            f"Give {flag('label_column', likely[0])}, or --label-column none if the images are unlabelled."
        )
    return []


def is_predictions(table: Table) -> bool:
    """Whether `predict` wrote the table. No person gives a confidence to so many decimals."""
    if not {"label", "confidence"} <= set(map(heading, table.header)):
        return False
    column = [*map(heading, table.header)].index("confidence")
    return any(map(_COMPUTED.fullmatch, table.cells(column)))


def read_classes(table: Table, columns: Sequence[int], coding: Coding) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and class names. A one-hot row without any class is unlabelled."""
    if len(columns) == 1:
        cells: Collection[str] = table.cells(columns[0])
        if any(map(_SHIELDED.match, set(cells))):
            cells = list(map(unshielded, cells))
        return number_classes(cells, table.path, coding.odd_classes)
    check_distinct_names(table, table.names(columns))
    chosen = np.full(len(table.rows), -1)
    for column in columns:
        present = concept_values(table, column, coding) == PRESENT
        if (twice := present & (chosen >= 0)).any():
            both = some_of(table.names([chosen[twice.argmax()], column]))
            raise table.error(table.rows.lines[twice.argmax()], f"the image has two classes, {both}. Keep one")
        chosen[present] = column
    used = table.names(np.unique(chosen[chosen >= 0]))
    class_names = in_natural_order(name for name in used if not is_among(name, _NO_CLASS_HEADINGS))
    label_of = {name: label for label, name in enumerate(class_names)}
    return np.array([*(label_of.get(name, -1) for name in table.header), -1])[chosen], class_names


def unshielded(cell: str) -> str:
    return _SHIELDED.sub("", cell)


def _known_values(table: Table, column: int, coding: Coding) -> dict[str, int]:
    return {cell: count for cell, count in table.cells(column).counts().items() if is_class(cell, coding.odd_classes)}


def _check_agree(table: Table, columns: Sequence[int]) -> None:
    """A name and a number for the same classes are one reading; a coarse and a fine class are two."""
    for other in columns[1:]:
        if same_classes(*(number_classes(table.cells(column))[0] for column in (columns[0], other))):
            continue
        first, second = table.names([columns[0], other])
        if is_among(first, VAGUE_CLASS_HEADINGS) or not is_among(second, VAGUE_CLASS_HEADINGS):
            raise UndecidedClassesError(
                f"{table.path}: both {first!r} and {second!r} could be the class, and they differ. "
                f"Choose one, as in {flag('label_column', first)}."
            )
        mend = flag("label_column", second)
        log.warning("%s: the classes are those of %r. For those of %r, give %s", table.path, first, second, mend)


def _one_hot_whatever_their_names(table: Table, taken: Collection[int], coding: Coding) -> list[int]:
    """A class may be named like a heading: the letter Y, a bank note, a date. The other columns then need it."""
    free = [i for i, name in enumerate(table.header) if name and i not in taken and "::" not in name]
    headings = (*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS, *SUBJECT_HEADINGS)
    headed = [i for i in free if is_among(table.header[i], headings)]
    if not all(is_yes_or_no(table, i, coding) and not re.search("(?i)class|label", table.header[i]) for i in headed):
        return []
    columns = [i for i in free if is_yes_or_no(table, i, coding, or_blank=True)]
    present, used = _count_present(table, columns, coding)
    is_needed = any(i in headed or is_bookkeeping(table.header[i]) for i in used)
    # Of two columns, one may as well be a yes-or-no class and the other its opposite.
    return columns if is_needed and len(used) > 2 and (present == 1).all() else []


def _count_present(table: Table, columns: Sequence[int], coding: Coding) -> tuple[np.ndarray, list[int]]:
    """How many of the columns say yes in each row, and the columns that ever do."""
    present, used = np.zeros(len(table.rows), np.int32), []
    for column in columns:
        if (here := concept_values(table, column, coding) == PRESENT).any():
            present += here
            used.append(column)
    return present, used


def _one_hot_columns(table: Table, free: Sequence[int], coding: Coding) -> list[int]:
    columns = [i for i in free if "::" not in table.header[i] and is_yes_or_no(table, i, coding, or_blank=True)]
    present, used = _count_present(table, columns, coding)
    if len(used) < 2:
        return []
    if (share := (present == 1).mean()) < _NEARLY_ALL:
        if share > 0.5 or present.max() == 1:
            log.warning(
                "%s: %s are read as concepts. If they are one-hot classes, list them in %s",
                *(table.path, some_of(table.names(columns)), flag("label_column")),
            )
        return []
    if (odd := np.flatnonzero(present != 1)).size:
        raise UndecidedClassesError(
            f"{table.path}: {some_of(table.names(columns))} look like one-hot classes, but line "
            f"{table.rows.lines[odd[0]]} has {present[odd[0]]} of them. If they are classes, list them in "
            f"{flag('label_column')}; if they are concepts, give --label-column none."
        )
    return columns


def _could_be_classes(table: Table, column: int, coding: Coding) -> bool:
    """Whether a column repeats several names or whole numbers."""
    counts = _known_values(table, column, coding)
    # Grades of which most are 0 look like a concept with slips.
    has_grades = any((whole_number(cell) or 0) > 1 and coding.meaning(cell) == INVALID for cell in counts)
    if is_among(table.header[column], CIRCUMSTANCE_HEADINGS) or (
        holds_concept(table, column, coding) and not has_grades
    ):
        return False
    is_name = (not is_image_name(cell) and (number(cell) is None or whole_number(cell) is not None) for cell in counts)
    return 1 < len(counts) <= _NEARLY_ALL * sum(counts.values()) and all(is_name)
