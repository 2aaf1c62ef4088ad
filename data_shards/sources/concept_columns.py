"""Which of a table's columns are concepts: those of yes or no, and those with a concept for each of their values."""

import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from data_shards.errors import log, some_of
from data_shards.file_search import is_image_name
from data_shards.layout import EACH_VALUE, Layout, flag
from data_shards.names import in_natural_order
from data_shards.sources.cells import ABSENT, INVALID, PRESENT, UNKNOWN, USUAL_CODING, Coding, is_prose, number
from data_shards.sources.headings import (
    CIRCUMSTANCE_HEADINGS,
    NAMES_SHOWN,
    SUBJECT_HEADINGS,
    is_among,
    is_bookkeeping,
    matching,
)
from data_shards.sources.labels import check_distinct_names, concept_values, number_classes, same_classes, spelling
from data_shards.sources.listing import Concepts
from data_shards.sources.text import Table

MAX_CATEGORIES = 50
_FEW_ROWS = 5

ConceptColumns = Mapping[int, Sequence[str]]
"""Each chosen column's categories; a column of yes or no has none."""


def concept_columns(
    table: Table, taken: Collection[int], layout: Layout, coding: Coding, only_concepts: bool = False
) -> ConceptColumns:
    """Chooses among the columns not `taken`. In a table of `only_concepts`, all but remarks must be concepts."""
    free = [column for column in range(len(table.header)) if column not in taken]
    open_to_it = [column for column in free if not is_bookkeeping(table.header[column])]
    if layout.concept_columns is not None:
        return _named_columns(table, open_to_it, layout.concept_columns, coding)
    chosen: dict[int, Sequence[str]] = {}
    for column in open_to_it:
        if _has_kinds_of_presence(table, column, coding):
            chosen[column] = _categories(table, column, coding)
        elif holds_concept(table, column, coding) or (only_concepts and not _holds_text(table, column, coding)):
            chosen[column] = ()
    # In a table of images without any concept, text more likely says where and how they were taken.
    if only_concepts or chosen:
        passed = SUBJECT_HEADINGS if only_concepts else (*SUBJECT_HEADINGS, *CIRCUMSTANCE_HEADINGS)
        texts = [i for i in open_to_it if i not in chosen and not is_among(table.header[i], passed)]
        texts = [i for i in texts if _holds_categories(table, i, coding)]
        if chosen:  # else nothing else can be meant
            texts = [i for i in texts if _describes(table, i, taken, coding, only_concepts)]
        chosen = dict(sorted((chosen | {i: _categories(table, i, coding) for i in texts}).items()))
    _warn_of_near_misses(table, [column for column in free if column not in chosen], coding)
    return chosen


def read_concept_columns(table: Table, columns: ConceptColumns, coding: Coding) -> Concepts:
    """The concepts of these columns; a category's is named `heading::category`."""
    names: list[str] = []
    values = np.empty((len(table.rows), sum(len(categories) or 1 for categories in columns.values())), np.int8)
    for column, categories in columns.items():
        if not categories:
            values[:, len(names)] = concept_values(table, column, coding)
            names.append(table.header[column])
            continue
        position = {spelling(category): i for i, category in enumerate(categories)}
        position_of = {cell: position.get(spelling(cell), -1) for cell in table.cells(column).counts()}
        found = np.fromiter(map(position_of.__getitem__, table.cells(column)), np.int8)
        for i, category in enumerate(categories):
            values[:, len(names)] = np.where(found < 0, UNKNOWN, found == i)
            names.append(f"{table.header[column]}::{category}")
    check_distinct_names(table, names)
    return Concepts.named(names, values)


def is_yes_or_no(table: Table, column: int, coding: Coding = USUAL_CODING, or_blank: bool = False) -> bool:
    """Whether a column holds concept values only, and not just blanks."""
    meanings = set(map(coding.meaning, table.cells(column).counts()))
    return INVALID not in meanings and (or_blank or bool(meanings & {PRESENT, ABSENT}))


def holds_concept(table: Table, column: int, coding: Coding) -> bool:
    """Whether half of the known cells are meant as yes or no; the others are then mistakes to report."""
    counts = _known(table, column, coding)
    if {cell.casefold() for cell in counts} == {"f", "m"} and coding.meaning("m") == INVALID:  # F is not "false" here
        return False
    meant = sum(count for cell, count in counts.items() if _is_meant_as_value(cell, coding))
    return 2 * meant >= counts.total() or _has_kinds_of_presence(table, column, coding)


def _named_columns(table: Table, free: Sequence[int], names: Sequence[str], coding: Coding) -> ConceptColumns:
    """A name may mean any column; a pattern means only `free` ones."""

    def find(some: Iterable[str]) -> set[int]:
        return {i for name in some for i in matching(table.header, [name]) if "*" not in name or i in free}

    by_value = find(name.removesuffix(EACH_VALUE) for name in names if name.endswith(EACH_VALUE))
    return {
        i: _categories(table, i, coding) if i in by_value or _holds_categories(table, i, coding) else ()
        for i in sorted(find(names) | by_value)
    }


def _known(table: Table, column: int, coding: Coding) -> Counter[str]:
    return Counter({cell: n for cell, n in table.cells(column).counts().items() if coding.meaning(cell) != UNKNOWN})


def _is_meant_as_value(cell: str, coding: Coding) -> bool:
    return coding.meaning(cell) != INVALID or number(cell) in (-1, 0, 1)


def _has_kinds_of_presence(table: Table, column: int, coding: Coding) -> bool:
    """Whether a column says `absent` or else in which way a thing is there, such as `regular` or `irregular`."""
    cells = {cell.casefold() for cell in _known(table, column, coding)}
    kinds = cells - {"absent"}
    if kinds == cells or not 0 < len(kinds) < MAX_CATEGORIES:
        return False
    return all(
        is_prose(kind)
        and coding.meaning(kind) == INVALID
        and not difflib.get_close_matches(kind, ("present", "absent"), cutoff=0.8)  # a typing slip
        for kind in kinds
    )


def _holds_categories(table: Table, column: int, coding: Coding) -> bool:
    cells = _known(table, column, coding)
    are_names = all(coding.meaning(cell) == INVALID and number(cell) is None for cell in cells)
    return (are_names and 1 < len(cells) <= MAX_CATEGORIES) or _has_kinds_of_presence(table, column, coding)


def _describes(table: Table, column: int, taken: Collection[int], coding: Coding, only_concepts: bool) -> bool:
    """Whether a column of text holds categories, and not remarks, files or other names for the classes."""
    counts = _known(table, column, coding)
    if any(map(is_image_name, counts)):
        return False
    if len(set(map(spelling, counts))) == counts.total():  # a table of a few classes has no room for repeats
        return only_concepts and len(counts) <= _FEW_ROWS and not any(" " in cell for cell in counts)
    labels = number_classes(table.cells(column))[0]
    others = (i for i in taken if len(table.cells(i).counts()) <= 2 * MAX_CATEGORIES)
    return not any(same_classes(labels, number_classes(table.cells(i))[0]) for i in others)


def _holds_text(table: Table, column: int, coding: Coding) -> bool:
    filled = [cell for cell in table.cells(column).counts() if cell]
    return (bool(filled) and all(map(is_prose, filled))) or _holds_categories(table, column, coding)


def _categories(table: Table, column: int, coding: Coding) -> tuple[str, ...]:
    cells = _known(table, column, coding)
    if len(cells) > MAX_CATEGORIES:
        problem = f"{table.header[column]!r} has more than {MAX_CATEGORIES} values, too many for a concept each"
        raise table.error(table.header_line, f"{problem}. Leave it out with {flag('ignore_columns')}")
    return in_natural_order({spelling(cell): cell for cell, _ in reversed(cells.most_common())}.values())


def _warn_of_near_misses(table: Table, unused: Sequence[int], coding: Coding) -> None:
    """Warns of the columns left out that somebody may have meant as concepts."""
    named = [column for column in unused if table.header[column]]
    if flags := table.names(column for column in named if is_yes_or_no(table, column, coding)):
        log.warning(
            "%s: %s hold yes or no, but are named like bookkeeping and are not read as concepts. If they are "
            "concepts, list them with the others in %s",
            *(table.path, some_of(flags, NAMES_SHOWN), flag("concept_columns")),
        )
    if others := table.names(column for column in named if not is_bookkeeping(table.header[column])):
        log.warning(
            "%s: %s do not hold yes or no, and are not read as concepts. For a group::value concept for each value "
            "of a column, name it beside the others in %s; for other words for yes and no, give %s",
            *(
                table.path,
                some_of(others, NAMES_SHOWN),
                flag("concept_columns", others[0] + EACH_VALUE, "*"),
                flag("present_values"),
            ),
        )
