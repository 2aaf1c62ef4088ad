"""Lists with a path and a label on each line, as DomainNet, Office-Home and VisDA have."""

import re
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, plain
from data_shards.file_search import IMAGE_SUFFIXES, is_image_name
from data_shards.layout import AUTOMATIC, Layout, flag
from data_shards.names import tidy
from data_shards.sources.cells import whole_number
from data_shards.sources.labels import is_first_row, number_classes
from data_shards.sources.list_fields import Fields, fields_after, folder_of, label_cells
from data_shards.sources.listing import Listing
from data_shards.sources.paths import find_files, finds_any
from data_shards.sources.rows import Row, Rows
from data_shards.sources.text import read_lines, some_lines

# The path runs to its ending, so both it and the label may hold spaces.
_ENTRY = re.compile(rf"""["']?(.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?([\s,;].*)?""", re.IGNORECASE)
_ENTRY_WITH_ODD_ENDING = re.compile(r"(\S+)(\s+-?[0-9]+)")
_GAP = re.compile(r"""["']?[\s,;]+["']?""")
_LONGEST_LINE = 8192
_PROBED_LINES = 40
_MOST_FIELDS_BEFORE = 4


def read_list(file: Path, folders: Sequence[Path], layout: Layout = AUTOMATIC) -> Listing:
    """Reads a list whose images lie in one of `folders`. A list of bare paths is unlabelled."""
    if any(name.isdecimal() for name in layout.names("concept_columns")):
        raise DataError(f"{file} has no header to name its concepts. Add a first line like 'path label striped'.")
    passed_over: list[int] = []
    rows = Rows.of(_entries(file, passed_over), 2)
    if not rows:
        raise DataError(f"{file} names no images. Each line should be like 'dog/001.jpg 3'.")
    fields = _with_fields_before(file, rows, folders, layout)
    cells, read_from = label_cells(fields, layout)
    if any(cells) and not all(cells):
        row = cells.index("")
        path = next(islice(fields.paths, row, None))
        raise DataError(f"{file}, line {rows.lines[row]}: {path!r} has no label, but others do. Add it; -1 is unknown.")
    labels, class_names = number_classes(cells, file, layout.knowing(set(map(folder_of, fields.paths))).odd_classes)
    folder, names = find_files(file, rows.lines, list(fields.paths), folders)
    kept = is_first_row(file, rows.lines, names, labels.__getitem__)
    names, labels = list(compress(names, kept)), labels[kept]
    folder_names = _folder_names(names, labels, class_names)

    ignored = [f"field {number}" for number in fields.numbers() if number not in (fields.path_number, *read_from)]
    ignored += [f"{some_lines(passed_over)} (titles, comments)"] if passed_over else []
    classes = f"classes from field {' and '.join(map(str, read_from))}" if class_names else "no class field"
    log.info(
        "%s: images from field %d, in %s; %s%s; ignored: %s",
        *(file, fields.path_number, plain(str(folder)), classes),
        *(", named after their folders" if folder_names else "", ", ".join(ignored) or "nothing"),
    )
    return Listing.of_files(folder, names, labels, folder_names or class_names)


def list_headings(file: Path) -> list[str]:
    """The numbers by which the settings may name this list's fields."""
    most = max((len(_GAP.split(start)) + len(fields_after(rest)) for _, (start, rest) in _entries(file, [])), default=0)
    return [str(number + 1) for number in range(most)]


def _entries(file: Path, passed_over: list[int]) -> Iterator[Row]:
    """Each line up to the end of its path, and the rest."""
    begun = False
    for number, line in enumerate(map(str.strip, read_lines(file)), start=1):
        is_short = len(line) <= _LONGEST_LINE and not line.startswith("# ")
        if match := is_short and (_ENTRY.fullmatch(line) or _ENTRY_WITH_ODD_ENDING.fullmatch(line)):
            begun = True
            yield number, [match[1], match[2] or ""]
        elif line.strip(",; \t"):
            if begun and not line.startswith("#"):
                raise DataError(
                    f"{file}, line {number}: {line[:80]!r} is not an image's path and label. Mend or remove it."
                )
            passed_over.append(number)


def _with_fields_before(file: Path, rows: Rows, folders: Sequence[Path], layout: Layout) -> Fields:
    """Words before a path are part of it, unless the image is found only without them."""
    starts = list(islice(rows.columns[0], 0, None, 1 + len(rows) // _PROBED_LINES))
    words = [_GAP.split(start) for start in starts]
    shortest = min(map(len, words))
    if shortest == 1 or finds_any(starts, folders):
        return Fields(file, rows.lines, (), *rows.columns)
    images = [i for i in range(shortest) if all(is_image_name(row[i]) for row in words)]
    if len(images) > 1:
        chosen = [i for i in images if str(i + 1) == layout.image_column]
        if not chosen:
            raise DataError(
                f"{file}: each line names {len(images)} images. "
                f"Choose a field by its number, as in {flag('image_column', str(images[0] + 1))}."
            )
        return _cut(file, rows, chosen[0], path_has_gaps=False)
    for count in range(1, min(shortest, _MOST_FIELDS_BEFORE + 1)):
        if finds_any([_GAP.split(start, count)[-1] for start in starts], folders):
            return _cut(file, rows, count, path_has_gaps=True)
    return Fields(file, rows.lines, (), *rows.columns)


def _cut(file: Path, rows: Rows, before: int, path_has_gaps: bool) -> Fields:
    def cut() -> Iterator[Row]:
        for line, (start, rest) in rows:
            words = _GAP.split(start, before if path_has_gaps else 0)
            if len(words) <= before:
                raise DataError(f"{file}, line {line}: other lines have {before} fields before the path. Add them.")
            gap = rest[:1] or " "
            yield line, [*words[: before + 1], "".join(gap + word for word in words[before + 1 :]) + rest]

    *leading, paths, rests = Rows.of(cut(), before + 2).columns
    return Fields(file, rows.lines, leading, paths, rests)


def _folder_names(names: Sequence[str], labels: np.ndarray, class_names: Sequence[str]) -> list[str] | None:
    """Names numbered classes after their folders, if each has its own. Published lists number them in many orders."""
    if len(class_names) < 2 or any(whole_number(name) is None for name in class_names):
        return None
    pairs = {(label, folder_of(name)) for label, name in zip(map(int, labels), names, strict=True) if label >= 0}
    folders = {tidy(folder) for _, folder in pairs}
    if len(pairs) == len(folders) == len(class_names) and "" not in folders:
        return [tidy(folder) for _, folder in sorted(pairs)]
    return None
