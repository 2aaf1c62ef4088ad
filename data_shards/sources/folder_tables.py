"""A folder that carries its labels in a table, as Hugging Face's image folders and Roboflow's exports do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, some_of
from data_shards.file_search import IMAGE_SUFFIXES, is_image_name, walk_files
from data_shards.layout import Layout, flag
from data_shards.names import loose
from data_shards.sources.cells import whole_number
from data_shards.sources.labels import same_classes
from data_shards.sources.listing import Listing
from data_shards.sources.tables import listing_and_account, table_headings

TABLE_NAMES = tuple(f"{name}.{suffix}" for name in ("metadata", "_classes", "labels") for suffix in ("csv", "tsv"))
_ANNOTATION_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
_MOST_FILES_PROBED = 20


def own_table(folder: Path, images: Sequence[str], others: Sequence[str]) -> Path | None:
    """The one table of a usual name that lies above all the images."""
    above = [
        name
        for name in others
        if name.rpartition("/")[2].casefold() in TABLE_NAMES
        and all(image.startswith(name[: name.rfind("/") + 1]) for image in images)
    ]
    return folder / above[0] if len(above) == 1 else None


def own_table_headings(folder: Path, layout: Layout) -> list[str]:
    """The columns that the settings may name."""
    files = list(walk_files(folder))
    table = own_table(folder, list(filter(is_image_name, files)), files)
    return table_headings(table, layout) if table else []


def read_own_table(table: Path, images: Sequence[Path], layout: Layout) -> tuple[Listing, str] | None:
    """The folder's images as its table labels them, and how it was read; None if the table gives no classes."""
    try:
        listing, account = listing_and_account(table, [table.parent, table.parent / "images"], None, layout)
    except DataError as error:
        if layout.given():
            raise
        log.warning("The folder's own table is not used, so its labels are missing. %s", error)
        return None
    if not listing.class_names:
        log.warning("%s has no class column, and is not used. Name one with %s", table, flag("label_column"))
        return None
    return _with_unlisted(listing, images, table), account


def agrees_with_folders(tabled: Listing, by_folder: Listing) -> bool:
    """Whether a table only repeats the class folders, by their names or by numbers."""
    row_of = {image: row for row, image in enumerate(map(str, by_folder.images))}
    pairs = [(label, row_of.get(str(image))) for label, image in zip(tabled.labels, tabled.images, strict=True)]
    known = np.array([(label, by_folder.labels[row]) for label, row in pairs if label >= 0 and row is not None])
    if not len(known) or not same_classes(*known.T):
        return False
    names = ((tabled.class_names[ours], by_folder.class_names[theirs]) for ours, theirs in np.unique(known, axis=0))
    return all(whole_number(ours) is not None or loose(ours) == loose(theirs) for ours, theirs in names)


def warn_of_unread_labels(folder: Path, others: Sequence[str]) -> None:
    """Warns of files in a folder that name images, since they may hold the real labels."""
    texts = sorted((name for name in others if name.lower().endswith(_ANNOTATION_SUFFIXES)), key=lambda n: n.count("/"))
    if found := [name for name in texts[:_MOST_FILES_PROBED] if _names_images(folder / name)]:
        log.warning(
            "%s: %s may hold labels, and is not read. To use it, give it in place of the folder, as a CSV table or "
            "a list",
            *(folder, some_of(found, 3)),
        )


def _names_images(file: Path) -> bool:
    if file.suffix.lower() in (".csv", ".tsv"):  # its rows may name images without their endings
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
