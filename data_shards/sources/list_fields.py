"""Which of the fields around a list's path is its label. `a.jpg red fox` has one field there, or two."""

import csv
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from data_shards.errors import UndecidedClassesError, log
from data_shards.layout import Layout, flag
from data_shards.names import loose, tidy
from data_shards.sources.cells import whole_number
from data_shards.sources.rows import Column

_AROUND_A_LABEL = "\"',; \t"
_EMPTY_FIELD = re.compile(r"([\t,;]) *\1 *[^\s,;]")
_SEVERAL_NUMBERS = re.compile(r"[-0-9.]+[\s,;][-0-9.\s,;]+")


@dataclass(frozen=True)
class Fields:
    """A list's lines, cut at their paths. Fields are numbered from 1, and the path is one field."""

    file: Path
    lines: Sequence[int]
    before: Sequence[Column]
    paths: Column
    rests: Column
    """All that follows each path."""

    @property
    def path_number(self) -> int:
        return len(self.before) + 1

    @cached_property
    def widths(self) -> set[int]:
        """The numbers of fields that follow a path."""
        return set(map(len, map(fields_after, self.rests)))

    def numbers(self) -> range:
        return range(1, self.path_number + max(self.widths) + 1)

    def field(self, number: int) -> list[str]:
        if number < self.path_number:
            return [sys.intern(tidy(cell)) for cell in self.before[number - 1]]
        place = number - self.path_number - 1
        return ["".join(fields_after(rest)[place : place + 1]) for rest in self.rests]

    def first_where(self, test: Callable[[str], object]) -> tuple[int, str] | None:
        """The first line whose rest passes a test, and that rest."""
        found = ((line, _whole(rest)) for line, rest in zip(self.lines, self.rests, strict=True) if test(rest))
        return next(found, None)


@lru_cache(maxsize=4096)
def _whole(rest: str) -> str:
    return tidy(rest).strip(_AROUND_A_LABEL)


def _delimiter(rest: str) -> str:
    return "\t" if "\t" in rest else next((mark for mark in ",;" if rest.lstrip().startswith(mark)), " ")


@lru_cache(maxsize=4096)
def fields_after(rest: str) -> tuple[str, ...]:
    """What follows a path, cut at tabs if there are any, else at the mark that ends the path."""
    text = tidy(rest).strip(",; \t")
    if re.fullmatch(r"'[^']*'", text):
        return (_whole(text),)
    cells = next(csv.reader([text], delimiter=_delimiter(rest), skipinitialspace=True))
    return tuple(filter(None, (cell.strip(_AROUND_A_LABEL) for cell in cells)))


def folder_of(path: str) -> str:
    return f"/{path}".rsplit("/", 2)[-2]


def label_cells(fields: Fields, layout: Layout) -> tuple[list[str], list[int]]:
    """Each line's label, and the fields that it was read from."""
    if layout.label_column != () and len(fields.widths) > 1:
        _check_no_empty_field(fields)
    named = [int(name) for name in layout.names("label_column") if name in map(str, fields.numbers())]
    if named := [number for number in named if number != fields.path_number]:
        return [sys.intern(" ".join(words).strip()) for words in zip(*map(fields.field, named), strict=True)], named
    first, after = fields.path_number + 1, list(fields.numbers()[fields.path_number :])
    if layout.label_column == () or not after:
        if layout.label_column is None:
            _check_no_label_before(fields)
        return [""] * len(fields.lines), []
    if found := fields.first_where(_holds_several_numbers):
        raise UndecidedClassesError(
            f"{fields.file}, line {found[0]}: {found[1][:80]!r} is more than one label. Keep one, choose one as in "
            f"{flag('label_column', str(first))}, or add a header that names the columns."
        )
    whole = list(map(_whole, fields.rests))
    if len(after) == 1 or _are_folder_names(whole, fields.paths):
        return whole, after

    line, example = fields.first_where(lambda rest: len(fields_after(rest)) > 1) or (0, "")
    where = f"{fields.file}, line {line}: {example[:80]!r}"
    alone, is_regular = fields.field(first), len(fields.widths) == 1
    if _are_separate(fields, alone, is_regular):
        log.warning("%s has extra fields. The first is the label; %s chooses another", where, flag("label_column"))
        return alone, [first]
    if not is_regular or len(set(alone)) == len(set(whole)):
        log.warning("%s is read as one label. If it has extra fields, give %s", where, flag("label_column", str(first)))
        return whole, after
    raise UndecidedClassesError(
        f"{where} is either a label with extra fields or one label with spaces. For the first, give "
        f"{flag('label_column', str(first))}; for the second, --label-column {','.join(map(str, after))}."
    )


def _check_no_empty_field(fields: Fields) -> None:
    """Repeated tabs may only line the fields up. Where their line is a field short, the next one would slip left."""
    most = max(fields.widths)
    if found := fields.first_where(lambda rest: len(fields_after(rest)) < most and _EMPTY_FIELD.search(rest)):
        raise UndecidedClassesError(
            f"{fields.file}, line {found[0]}: a field is empty. Fill it, with -1 for an unknown label, "
            "or add a header that names the columns."
        )


def _holds_several_numbers(rest: str) -> bool:
    is_one_number = len(fields_after(rest)) == 1 and whole_number(_whole(rest)) is not None
    return not is_one_number and bool(_SEVERAL_NUMBERS.fullmatch(_whole(rest)))


def _are_folder_names(cells: Sequence[str], paths: Column) -> bool:
    folders = (folder_of(path.replace("\\", "/")) for path in paths)
    return all(loose(cell) == loose(folder) for cell, folder in zip(cells, folders, strict=True))


def _are_separate(fields: Fields, first: Sequence[str], is_regular: bool) -> bool:
    """Whether the list itself shows that a label ends with its first field."""
    delimiters = set(map(_delimiter, fields.rests))
    if delimiters == {"\t"} or (is_regular and (fields.before or " " not in delimiters)):
        return True
    # A number that goes with several words is a label with extra fields; "1 star" and "2 stars" are names.
    are_numbers = all(whole_number(cell) is not None for cell in first)
    is_numbered = are_numbers and len(set(first)) < len(set(map(_whole, fields.rests)))
    return is_numbered or _are_folder_names(first, fields.paths)


def _check_no_label_before(fields: Fields) -> None:
    for number, cells in enumerate(fields.before, start=1):
        if 1 < len(counts := cells.counts()) < counts.total():
            raise UndecidedClassesError(
                f"{fields.file}: field {number}, before the path, could be a label or an id. "
                f"Give {flag('label_column', str(number))}, or --label-column none."
            )
