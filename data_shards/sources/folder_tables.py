"""A folder that carries its labels in a table, as Hugging Face's image folders and Roboflow's exports do."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, quietly, some_of
from data_shards.file_search import IMAGE_SUFFIXES, is_image_name, walk_files
from data_shards.layout import AUTOMATIC, Layout, flag
from data_shards.names import loose, positions_of
from data_shards.sources.cells import whole_number
from data_shards.sources.class_columns import is_predictions
from data_shards.sources.headings import (
    CIRCUMSTANCE_HEADINGS,
    CLASS_HEADINGS,
    CLASS_NUMBER_HEADINGS,
    PATH_HEADINGS,
    is_among,
    is_bookkeeping,
)
from data_shards.sources.labels import same_classes
from data_shards.sources.listing import Listing
from data_shards.sources.tables import Reading, table_headings, table_reading
from data_shards.sources.text import TABLE_SUFFIXES, Table, read_table

TABLE_NAMES = tuple(f"{name}{suffix}" for name in ("metadata", "_classes", "labels") for suffix in TABLE_SUFFIXES)
_MOST_FILES_PROBED = 20
_ROWS_PROBED = 200


def own_table(folder: Path, images: Sequence[str], others: Sequence[str]) -> Path | None:
    """The one table of a usual name that lies above all the images."""
    named = [name for name in others if name.rpartition("/")[2].casefold() in TABLE_NAMES]
    above = _above_all(folder, images, named)
    return above[0] if len(above) == 1 else None


def own_table_headings(folder: Path, layout: Layout) -> list[str]:
    """The columns that the settings may name."""
    files = list(walk_files(folder))
    table = own_table(folder, list(filter(is_image_name, files)), files)
    return table_headings(table, layout) if table else []


def with_own_table(
    folder: Path, table: Path, names: Sequence[str], layout: Layout, by_folders: Callable[[], Listing]
) -> Listing:
    """The images as the table labels them, or as the folders do if it has no classes or repeats theirs."""
    folders = None
    with suppress(DataError), quietly():  # folders that cannot be classes leave only the table
        folders = by_folders()
    class_names = folders.class_names if folders else ()
    without_it = f"To do without the table, write {folder}:folders or {folder}:unlabelled."
    try:
        tabled, account, is_one_hot = _read(table, layout)
    except DataError as error:
        if not layout.given() and _column_of(table, class_names, once_each=True) is not None:
            return by_folders()  # it describes the classes, not the images
        raise type(error)(f"{error} {without_it}") from None
    if folders and class_names and not tabled.class_names:
        if (column := _column_of(table, class_names)) and is_bookkeeping(column) and layout.label_column is None:
            raise DataError(
                f"{table} has no class column, and the folders are its {column!r}. Name the classes with "
                f"{flag('label_column')}. {without_it}"
            )
        log.info("%s has no class column, so the folders are the classes; for its concepts, give --concepts", table)
        return by_folders()
    if folders and len(class_names) > 1 and not layout.label_column:
        if not layout.given() and agrees_with_folders(tabled, folders):
            log.info("%s repeats the class folders and is not used; give it itself for its other columns", table)
            return by_folders()
        if is_one_hot and not agrees_with_folders(tabled, folders):
            raise DataError(
                f"{folder}: the classes could be the folders {some_of(class_names)}, or the columns "
                f"{some_of(tabled.class_names)} of {table.name}. For the folders, write {folder}:folders, with "
                f"--concepts {table} if the columns are concepts; for the columns, give {table} itself."
            )
        if not (_only_renames(tabled, folders) or _tells_what_folders_are(table, class_names)):
            raise DataError(
                f"{folder}: the folders ({some_of(class_names, 3)}) and {table.name} "
                f"({some_of(tabled.class_names, 3)}) disagree on the images' classes. For the folders', write "
                f"{folder}:folders; for the table's, give {table} itself."
            )
    log.info("%s", account)
    return _with_unlisted(tabled, [folder / name for name in names], table)


def check_other_tables(folder: Path, images: Sequence[str], others: Sequence[str], by_folders: Listing) -> None:
    """A file of any name may hold the real labels. Where they contradict the folders, there are two readings."""
    texts = [name for name in others if name.lower().endswith((*TABLE_SUFFIXES, ".txt", ".json"))]
    texts = sorted(texts, key=lambda name: name.count("/"))[:_MOST_FILES_PROBED]
    tables = _above_all(folder, images, [name for name in texts if name.lower().endswith(TABLE_SUFFIXES)])
    for table in tables if len(by_folders.class_names) > 1 else ():
        try:
            with quietly():
                tabled, _, is_one_hot = _read(table, AUTOMATIC)
        except DataError:
            continue
        if len(tabled.class_names) > 1 and not is_one_hot and not _are_alike(tabled, by_folders):
            raise DataError(
                f"{folder}: the classes could be the folders {some_of(by_folders.class_names, 3)}, or "
                f"{some_of(tabled.class_names, 3)} of {table.name}. Write {folder}:folders, or give {table} itself."
            )
    if found := [name for name in texts if _names_images(folder / name) and not _is_predictions(folder / name)]:
        log.warning(
            "%s: %s may hold labels, and is not read. To use it, give it in place of the folder, as a table or a list",
            *(folder, some_of(found, 3)),
        )


def _read(table: Path, layout: Layout) -> Reading:
    return table_reading(table, [table.parent, table.parent / "images"], None, layout)


def _above_all(folder: Path, images: Sequence[str], tables: Sequence[str]) -> list[Path]:
    above = (name for name in tables if all(image.startswith(name[: name.rfind("/") + 1]) for image in images))
    return [folder / name for name in above if not _is_predictions(folder / name)]


def _cells(file: Path, most_rows: int | None = None) -> Table | None:
    try:
        return read_table(file, (*PATH_HEADINGS, *CLASS_HEADINGS), most_rows)
    except DataError:
        return None


def _is_predictions(file: Path) -> bool:
    start = _cells(file, _ROWS_PROBED)
    if start is None or "confidence" not in map(loose, start.header):
        return False
    return is_predictions(start) or is_predictions(_cells(file) or start)


def _column_of(file: Path, class_names: Sequence[str], once_each: bool = False) -> str | None:
    """The heading of a column that has the folders' names, perhaps as a list of the classes does."""
    if len(class_names) < 2 or (table := _cells(file)) is None:
        return None
    for name, cells in zip(table.header, table.rows.columns, strict=True):
        found = list(map(loose, [name, *cells]))
        if set(map(loose, class_names)) <= set(found) and (not once_each or len(set(found)) == len(found)):
            return name
    return None


def _label_pairs(tabled: Listing, by_folder: Listing) -> np.ndarray:
    row_of = {image: row for row, image in enumerate(map(str, by_folder.images))}
    pairs = [(label, row_of.get(str(image))) for label, image in zip(tabled.labels, tabled.images, strict=True)]
    return np.array([(label, by_folder.labels[row]) for label, row in pairs if label >= 0 and row is not None])


def _are_alike(tabled: Listing, by_folder: Listing) -> bool:
    """Whether the table has the folders' classes by name, if with corrections, or groups the images as they do."""
    known = _label_pairs(tabled, by_folder)
    is_named_alike = set(map(loose, tabled.class_names)) <= set(map(loose, by_folder.class_names))
    return is_named_alike or not len(known) or same_classes(*known.T)


def _only_renames(tabled: Listing, by_folder: Listing) -> bool:
    """Whether the table groups the images as the folders do, and gives no folder another's name."""
    known = _label_pairs(tabled, by_folder)
    if not len(known) or not same_classes(*known.T):
        return False
    named = positions_of(tabled.class_names, by_folder.class_names)
    return agrees_with_folders(tabled, by_folder) or all(named[ours] in (-1, theirs) for ours, theirs in known)


def _tells_what_folders_are(table: Path, class_names: Sequence[str]) -> bool:
    """Whether the table lists the folders as its splits, patients or the like."""
    column = _column_of(table, class_names)
    if column is None or is_among(column, (*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS)):
        return False
    return is_bookkeeping(column) or is_among(column, CIRCUMSTANCE_HEADINGS)


def agrees_with_folders(tabled: Listing, by_folder: Listing) -> bool:
    """Whether a table only repeats the class folders, by their names or by numbers."""
    known = _label_pairs(tabled, by_folder)
    if not len(known) or not same_classes(*known.T):
        return False
    names = ((tabled.class_names[ours], by_folder.class_names[theirs]) for ours, theirs in np.unique(known, axis=0))
    return all(whole_number(ours) is not None or loose(ours) == loose(theirs) for ours, theirs in names)


def _names_images(file: Path) -> bool:
    if file.suffix.lower() in TABLE_SUFFIXES:  # its rows may name images without their endings
        return True
    try:
        if not file.is_file():
            return False
        with file.open("rb") as stream:
            start = stream.read(2**14).replace(b"\0", b"").lower()
    except OSError:
        return False
    return any(suffix.encode() in start for suffix in IMAGE_SUFFIXES)


def _with_unlisted(listing: Listing, images: Sequence[Path], table: Path) -> Listing:
    """Images without a row stay in the set, unlabelled."""
    listed = set(map(str, listing.images))
    if not (extra := [image for image in images if str(image) not in listed]):
        return listing
    log.warning("%s has no row for %d images, such as %r; they are unlabelled", table, len(extra), extra[0].name)
    more = Listing.of_files(table.parent, [image.relative_to(table.parent).as_posix() for image in extra], [], ())
    return replace(
        listing,
        names=[*listing.names, *more.names],
        images=[*listing.images, *more.images],
        labels=np.pad(listing.labels, (0, len(extra)), constant_values=-1),
        concepts=replace(
            listing.concepts, values=np.pad(listing.concepts.values, ((0, len(extra)), (0, 0)), constant_values=-1)
        ),
    )
