"""Lists with a path and a label on each line, as DomainNet, Office-Home and VisDA have."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log
from data_shards.image_files import IMAGE_SUFFIXES
from data_shards.names import tidy
from data_shards.sources.labels import distinct_rows, number_classes, whole_number
from data_shards.sources.listing import Listing
from data_shards.sources.paths import locate
from data_shards.sources.text import numbered_lines

# The path runs to its ending, so both it and the label may hold spaces.
_ENTRY = re.compile(rf"""["']?(.+(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?(?:[\s,;]+(.*))?""", re.IGNORECASE)
_ENTRY_WITH_ODD_ENDING = re.compile(r"(\S+)\s+(-?[0-9]+)")
_LONGEST_LINE = 8192


def read_list(file: Path, folders: Sequence[Path]) -> Listing:
    """Reads a list whose images lie in one of `folders`. A list of bare paths is unlabelled."""
    lines, paths, cells = zip(*_entries(file), strict=True)
    if any(cells) and not all(cells):
        row = cells.index("")
        raise DataError(
            f"{file}, line {lines[row]}: {paths[row]!r} has no label, but others do. Add it; -1 is unknown."
        )
    folder, names = locate(file, list(zip(lines, paths, strict=True)), folders)
    labels, class_names = number_classes(cells)
    kept = distinct_rows(file, lines, names, labels.tolist())
    names, labels = [names[row] for row in kept], labels[kept]
    return Listing.of_files(folder, names, labels, _folder_names(names, labels, class_names) or class_names)


def _entries(file: Path) -> list[tuple[int, str, str]]:
    entries: list[tuple[int, str, str]] = []
    titles = []
    for number, line in numbered_lines(file):
        match = len(line) <= _LONGEST_LINE and (_ENTRY.fullmatch(line) or _ENTRY_WITH_ODD_ENDING.fullmatch(line))
        if match:
            label = tidy(match[2] or "").strip("\"',; \t")
            if whole_number(label) is None and re.fullmatch(r"[-0-9.]+[\s,;][-0-9.\s,;]+|.*\t.*", label):
                raise DataError(
                    f"{file}, line {number}: {label!r} is more than one label. Keep one, or use a CSV table."
                )
            entries.append((number, match[1], label))
        elif not entries:
            titles.append(number)
        elif line.strip(",; \t") and not line.startswith("#"):
            raise DataError(
                f"{file}, line {number}: {line[:80]!r} is not an image's path and label. Mend or remove it."
            )
    if not entries:
        raise DataError(f"{file} names no images. Each line should be like 'dog/001.jpg 3'.")
    if titles:
        log.warning("%s: passing over the text before line %d", file, entries[0][0])
    return entries


def _folder_names(names: Sequence[str], labels: np.ndarray, class_names: Sequence[str]) -> list[str] | None:
    """Names numbered classes after their folders, if each has its own. Published lists number them in many orders."""
    if len(class_names) < 2 or any(whole_number(name) is None for name in class_names):
        return None
    pairs = {(label, tidy(f"/{name}".rsplit("/", 2)[-2])) for label, name in zip(labels.tolist(), names, strict=True)}
    pairs = {(label, folder) for label, folder in pairs if label >= 0}
    folders = {folder for _, folder in pairs}
    if len(pairs) == len(folders) == len(class_names) and "" not in folders:
        return [folder for _, folder in sorted(pairs)]
    return None
