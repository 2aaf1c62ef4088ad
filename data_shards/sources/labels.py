"""Reading class labels and concept values from columns, and refusing rows that contradict each other."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, some_of
from data_shards.layout import EACH_VALUE, flag
from data_shards.names import BLANKS, in_natural_order, loose
from data_shards.sources.cells import INVALID, USUAL_CODING, Coding, number, whole_number
from data_shards.sources.headings import heading
from data_shards.sources.listing import Concepts
from data_shards.sources.text import Table

_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,]000")


def read_concepts(table: Table, columns: Sequence[int], coding: Coding = USUAL_CODING) -> Concepts:
    """The concepts in these columns, named by their headings."""
    check_distinct_names(table, table.names(columns))
    values = np.empty((len(table.rows), len(columns)), np.int8)
    for k, column in enumerate(columns):
        values[:, k] = concept_values(table, column, coding)
    return Concepts.named(table.names(columns), values)


def check_distinct_names(table: Table, names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(map(loose, names)).items() if count > 1]:
        raise table.error(table.header_line, f"two columns are named {some_of(repeated)}. Rename or remove one")


def concept_values(table: Table, column: int, coding: Coding) -> np.ndarray:
    """int8 [N], from a column in which every cell must be a concept value."""
    values = np.fromiter(map(coding.meaning, table.cells(column)), np.int8, len(table.rows))
    if not (invalid := values == INVALID).any():
        return values
    row, name = int(invalid.argmax()), table.header[column]
    cell = next(islice(table.cells(column), row, None))
    if number(cell) == -1:
        mend = (
            "It means absent in a 1/-1 coding, and unknown in others. "
            f"Give {flag('absent_values', '-1')} or {flag('unknown_values', '-1')}"
        )
    else:
        mend = (
            f"Write 1 or yes, 0 or no, or nothing for unknown; or list it in {flag('present_values')}, "
            f"--absent-values or --unknown-values. For a group::value concept for each of the column's values, give "
            f"{flag('concept_columns', name + EACH_VALUE, '*')}; to leave the column out, {flag('ignore_columns')}"
        )
    raise table.error(table.rows.lines[row], f"{cell!r} under {name!r} is not a concept value. {mend}")


def class_numbers(cells: Collection[str]) -> dict[str, int]:
    """The cells that are whole numbers. 1,000 is not the class 1, unless the column is written to three decimals."""
    numbers = {cell: value for cell in cells if (value := whole_number(cell)) is not None}
    if all(cell.endswith(".000") for cell in numbers) or {"0.000", "0,000"} & set(numbers):
        return numbers
    return {cell: value for cell, value in numbers.items() if not _THOUSANDS.fullmatch(cell)}


def spelling(cell: str) -> str:
    """A class or category as `loose` has it, and without a full stop or wide letters."""
    word = loose(unicodedata.normalize("NFKC", cell).rstrip("."))
    return word if len(word) > 1 else loose(cell)


def is_class(cell: str, odd_classes: Collection[str]) -> bool:
    return cell.casefold() not in BLANKS or cell.casefold() in odd_classes


def number_classes(
    cells: Collection[str], file: Path | str | None = None, odd_classes: Collection[str] = ()
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Labels and class names from a column. Spellings that differ only in case are one class; blank is unknown.

    Given the `file`, it says which spellings it joined and which it took for unknown.
    """
    counts = Counter(cells)
    numbers = class_numbers(counts)
    # Nobody labels one class and leaves the rest unknown, or counts down past the mark for unknown.
    is_signed = set(numbers.values()) == {-1, 1} and set(counts) - {""} == set(numbers)
    counts_minus_one = "-1" in odd_classes or is_signed or min(numbers.values(), default=0) < -1
    spellings: dict[str, list[str]] = {}
    for cell, _ in counts.most_common():
        if is_class(cell, odd_classes) and (counts_minus_one or numbers.get(cell) != -1):
            spellings.setdefault(str(numbers[cell]) if cell in numbers else spelling(cell), []).append(cell)
    if len(spellings) == 1 and not spellings.keys() & set(map(str, numbers.values())):
        # For the same reason, NA beside EU alone is a class. NaN is only ever written by a program.
        words = [
            cell for cell, _ in counts.most_common() if cell.isalpha() and not is_class(cell, {*odd_classes, "nan"})
        ]
        if len(set(map(spelling, words))) == 1:
            spellings[spelling(words[0])] = words
    by_name = {
        re.sub(r"[.,eE].*", "", alike[0]) if alike[0] in numbers else alike[0]: alike for alike in spellings.values()
    }
    class_names = in_natural_order(by_name)
    label_of = dict.fromkeys(counts, -1) | {cell: i for i, name in enumerate(class_names) for cell in by_name[name]}
    if file and class_names:
        _warn_of_spellings(file, by_name, [cell for cell, label in label_of.items() if cell and label < 0])
    return np.fromiter(map(label_of.__getitem__, cells), np.int64), class_names


def _warn_of_spellings(file: Path | str, by_name: dict[str, list[str]], blanks: Sequence[str]) -> None:
    if joined := [" = ".join(map(repr, alike)) for alike in by_name.values() if len(alike) > 1]:
        shown = ", ".join(joined[:8]) + (f" and {len(joined) - 8:,} more" if len(joined) > 8 else "")
        log.warning("%s: these spellings are one class; rename any that is not: %s", file, shown)
    letters = {name: heading(unicodedata.normalize("NFKC", name)) for name in by_name if number(name) is None}
    counts = Counter(letters.values())
    if alike := [name for name, key in letters.items() if len(key) > 1 and counts[key] > 1]:
        log.warning("%s: %s are separate classes; spell them alike if they are one", file, some_of(sorted(alike)))
    if blanks:
        log.warning("%s: %s is read as no class; rename it if it is one", file, some_of(blanks))


def same_classes(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two labellings differ in nothing but how they number the classes."""
    pairs = np.unique((first + 1) * (second.max() + 2) + second + 1)
    return len(pairs) == len(np.unique(first)) == len(np.unique(second)) and np.array_equal(first < 0, second < 0)


def distinct_rows(file: Path, lines: Sequence[int], keys: Sequence[str], facts: Sequence[Hashable]) -> list[int]:
    """The first row of each key. A key that comes again with other facts is refused, naming both lines."""
    return np.flatnonzero(is_first_row(file, lines, keys, facts.__getitem__)).tolist()


def is_first_row(
    file: Path,
    lines: Sequence[int],
    keys: Sequence[str],
    facts: Callable[[int], Hashable],
    key_of: Callable[[str], str] = str,
) -> np.ndarray:
    """`distinct_rows` as a mask, for millions of rows: only those whose hashes repeat are compared."""
    hashes = np.fromiter(map(hash, map(key_of, keys)), np.int64, len(keys))
    ordered = np.sort(hashes)
    first: dict[str, int] = {}
    kept = np.ones(len(keys), bool)
    for row in map(int, np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))):
        earlier = first.setdefault(key_of(keys[row]), row)
        if facts(earlier) != facts(row):
            raise DataError(
                f"{file}, lines {lines[earlier]} and {lines[row]}: {keys[row]!r} has two labellings. Keep one."
            )
        kept[row] = earlier == row
    if repeats := int((~kept).sum()):
        log.warning("%s: %d rows repeat an earlier one and count once", file, repeats)
    return kept
