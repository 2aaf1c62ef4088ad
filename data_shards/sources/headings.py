"""The names that people give their columns."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

NAMES_SHOWN = 60

# Where several columns agree, the earliest heading is taken.
PATH_HEADINGS = (
    *("path", "image path", "img path", "file path", "filename", "image filename", "img filename", "file"),
    *("image file", "image name", "image", "img", "photo", "image id"),
)
CLASS_HEADINGS = ("class name", "label name", "label", "class", "class label", "category", "labels", "y", "target")
# These often mean something else, so they yield to a column that says "class" or "label".
VAGUE_CLASS_HEADINGS = ("category", "y", "target")
CLASS_NUMBER_HEADINGS = tuple(
    f"{noun} {number}"
    for noun in ("class", "label", "category", "target")
    for number in ("id", "index", "idx", "number", "num", "no")
)
# These give the classes only in a table that has none of the above.
SUBJECT_HEADINGS = ("category name", "classes", "ground truth", "diagnosis", "dx", "species", "breed", "choice")
PART_HEADINGS = ("split", "domain")
# What a sheet of images to label shows beside its paths and labels. A guess must never pass for a label.
ADVICE_HEADINGS = ("model_guess", "model_confidence", "original_name")
OTHER_HEADINGS = (
    *("", "id", "index", "unnamed 0", "row", "img id", "image id", "fold", "kfold", "width", "height"),
    *("note", "notes", "comment", "comments", "remark", "remarks", "description", "source", "url", "date"),
    *("annotator", "annotated by", "rater", "reviewer", "worker", "user", "lead time", "created at", "updated at"),
    *("is train", "is training", "is test", "is val", "is valid"),
)
# These may be concepts, but are unlikely to be what a table's author classifies.
CIRCUMSTANCE_HEADINGS = ("camera", "site", "location", "age", "sex", "year", "license", "author", "caption", "text")


def heading(cell: str) -> str:
    """A column's name, without case, spaces or punctuation. A name that is only emoji keeps them."""
    return re.sub(r"[\W_]+", "", cell.casefold()) or "".join(c for c in cell if unicodedata.category(c) == "So")


def is_among(cell: str, names: Iterable[str]) -> bool:
    return heading(cell) in map(heading, names)


_BOOKKEEPING = frozenset(map(heading, (*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS, *PART_HEADINGS, *OTHER_HEADINGS)))


def is_bookkeeping(cell: str) -> bool:
    """Whether a heading says that its column is no concept, even if it holds only 0 and 1."""
    return heading(cell) in _BOOKKEEPING or is_id(cell)


def is_id(cell: str) -> bool:
    return bool(re.search(r"[ _.-](?i:id)$|[a-z]I[dD]$", cell))


def matching(header: Sequence[str], names: Iterable[str]) -> list[int]:
    """The columns that the user's names mean: as written, else in any case and spacing, or by a pattern with `*`."""
    found: set[int] = set()
    for name in names:
        if name in header:
            found |= {i for i, cell in enumerate(header) if cell == name}
        elif "*" in name:
            pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", name))), re.IGNORECASE)
            found |= {i for i, cell in enumerate(header) if cell and pattern.fullmatch(cell)}
        elif key := heading(name):
            found |= {i for i, cell in enumerate(header) if heading(cell) == key}
    return sorted(found)
