"""A CSV file of images to label, which training reads back as it is.

Its paths start at the file's own folder, so it works from any directory and can be sent on with its images. An image
that does not lie below that folder as a file is copied into FILE_images/, under its own name as far as possible.
"""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from data_shards import DataError, ImageSet
from data_shards.errors import BrokenImageError
from data_shards.file_search import read_file
from data_shards.names import loose, tidy
from data_shards.own_outputs import is_edited, remember
from data_shards.sources.copies import ORIGINALS_FILE, content_id, folder_of_copies, originals_as_text, read_originals
from data_shards.sources.headings import ADVICE_HEADINGS, heading
from data_shards.sources.text import read_table
from trainer.errors import InputError
from trainer.explain.label_page import write_page
from trainer.plumbing.files import as_text, write_text, written
from trainer.storage.outputs import check_output

HEADER = ("path", "label")
NO_CLASS = "none of these"
# What a table's reader takes for something else, or some file system refuses.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f\ufeff\\:*?"<>|]')
_LONGEST_NAME = 200


def check_sheet(out: Path) -> None:
    """Refuses to replace anything but a sheet that nobody has worked on."""
    if out.suffix.lower() != ".csv" or (out.exists() and not out.is_file()) or _plain(out.name) != tidy(out.name):
        raise InputError(f"--out: {out} cannot be a table for training. Give a plain file name that ends in .csv.")
    if not any(is_replaceable(out, header, "label") for header in (HEADER, (*HEADER, *ADVICE_HEADINGS))):
        raise InputError(f"--out: {out} holds labels or other work, which would be lost. Choose another name.")
    check_output(page_of(out))


def page_of(sheet: Path) -> Path:
    return sheet.with_suffix(".html")


def is_replaceable(file: Path, header: Sequence[str], blank: str) -> bool:
    """Whether the file is absent or empty, or has this header and nothing under `blank`, and is unchanged."""
    if not file.is_file() or not file.stat().st_size:
        return True
    if is_edited(file):
        return False
    try:
        table = read_table(file, header[:1])
    except DataError:
        return False
    return [*map(heading, table.header)] == [*map(heading, header)] and not any(table.cells(header.index(blank)))


def write_sheet(
    out: Path, images: ImageSet, class_names: Sequence[str], guesses: Sequence[tuple[str, float]] = ()
) -> None:
    """Also writes its page. Without the model's `guesses` and their confidences, the sheet is for an audit."""
    check_sheet(out)
    copies = folder_of_copies(out)
    originals, paths, taken = read_originals(copies), [], set[str]()
    for row in range(len(images)):
        if (path := _in_place(out.parent, images, row)) is None:
            data = images.read(row)
            path = f"{copies.name}/{_copy(copies, images.name(row), data, taken)}"
            if content_id(data) != int(images.content_ids[row]):
                originals[content_id(data)] = int(images.content_ids[row])
        paths.append(path if as_text(path) == path else f"./{path}")
    if originals:
        write_text(copies / ORIGINALS_FILE, originals_as_text(originals))
    header, rows = [*HEADER, *ADVICE_HEADINGS * bool(guesses)], [[path, ""] for path in paths]
    for row, (guess, confidence) in enumerate(guesses):
        rows[row] += [as_text(guess), f"{confidence:.2f}", as_text(_UNSAFE.sub("_", images.name(row)))]
    write_table(out, header, rows)
    labels = class_names if guesses or NO_CLASS in map(loose, class_names) else [*class_names, NO_CLASS]
    write_page(page_of(out), out, [header, *rows], images, labels)


def write_table(out: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """With a byte-order mark, without which Excel would garble the names when it saves the file again."""
    with written(out) as stream:
        csv.writer(codecs.getwriter("utf-8-sig")(stream, "backslashreplace")).writerows([header, *rows])
    remember(out)


def _in_place(folder: Path, images: ImageSet, row: int) -> str | None:
    """The path from `folder` to the image's own file. A packed set knows only the last parts of where it came from."""
    origin = PurePosixPath(images.locate(row)[0].manifest.origin).parts
    for start in range(len(origin), -1, -1):
        path = "/".join([*origin[start:], images.name(row)])
        if all(part == _plain(part) for part in path.split("/")):
            with suppress(BrokenImageError):
                if content_id(read_file(folder / path)) == int(images.content_ids[row]):
                    return path
    return None


def _copy(folder: Path, name: str, data: bytes, taken: set[str]) -> str:
    """Replaces no file, since a sheet that was filled in under another name may rely on it."""
    wanted = PurePosixPath(*map(_plain, name.split("/")))
    endings = (".png",) if data.startswith(b"\x89PNG") else (".jpg", ".jpeg")
    stem, ending = (wanted.stem, wanted.suffix) if wanted.suffix.lower() in endings else (wanted.name, endings[0])
    for number in itertools.count(1):
        path = str(wanted.with_name(f"{stem}{f' ({number})' * (number > 1)}{ending}"))
        file = folder / path
        if path.casefold() not in taken and (not file.exists() or (file.is_file() and file.read_bytes() == data)):
            break
    with written(file) as stream:
        stream.write(data)
    taken.add(path.casefold())
    return path


def _plain(part: str) -> str:
    """One part of a path, such that it stays inside its folder and comes back from a table unchanged."""
    short = tidy(_UNSAFE.sub("_", part)).encode(errors="replace")[-_LONGEST_NAME:].decode(errors="ignore").strip()
    return short if short.strip(".") else "_"
