"""A folder for each class, or one flat folder of unlabelled images."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from data_shards.errors import DataError, log, some_of
from data_shards.file_search import IMAGE_SUFFIXES, images_among, is_image_name, is_litter, walk_files
from data_shards.layout import AUTOMATIC, Layout
from data_shards.names import in_natural_order, loose, tidy
from data_shards.sources.folder_tables import agrees_with_folders, own_table, read_own_table, warn_of_unread_labels
from data_shards.sources.listing import Listing

_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
_HOLDER_NAMES = {"images", "imgs", "img", "photos", "data", "unlabeled", "unlabelled"}


def read_folder(folder: Path, layout: Layout = AUTOMATIC, use_table: bool = True) -> Listing:
    """A folder's images, with classes from its own table if it has one, or else from its folders."""
    folder = folder.absolute()
    files = list(walk_files(folder))
    names = images_among(folder, files)
    if not names:
        raise DataError(f"{folder} holds no images. Their names must end in {', '.join(IMAGE_SUFFIXES)}.")
    others = [name for name in files if not is_image_name(name)]
    table = own_table(folder, names, others) if use_table else None
    if others := [name for name in others if table is None or folder / name != table]:
        log.info("%s: passing over files that are not named like images: %s", folder, some_of(others, 3))
        if use_table:
            warn_of_unread_labels(folder, others)
    if table is None or (found := read_own_table(table, [folder / name for name in names], layout)) is None:
        return _by_folders(folder, names)
    tabled, account = found
    with suppress(DataError):  # folders that cannot be classes leave only the table
        if not layout.given() and (by_folder := _by_folders(folder, names)).class_names:
            if agrees_with_folders(tabled, by_folder):
                log.info("%s repeats the class folders and is not used; give it itself for its other columns", table)
                return by_folder
            log.warning("%s gives other classes than the folders. For the folders', write %s:folders", table, folder)
    log.info("%s", account)
    return tabled


def _by_folders(folder: Path, names: list[str]) -> Listing:
    """The first level of folders gives the classes; folders within a class belong to that class."""
    # An archive often unpacks into one folder that wraps the real one.
    while (inner := _only_folder(names)) and any(name.count("/") > 1 for name in names):
        folder, names = folder / inner, [name[len(inner) + 1 :] for name in names]
    if _only_folder(names) or not any("/" in name for name in names):
        return _one_folder(folder, names)

    classes = [tidy(name.partition("/")[0]) if "/" in name else None for name in names]
    class_names = in_natural_order(name for name in classes if name is not None)
    _check_are_classes(folder, names, class_names)
    folders = (tidy(path.name) for path in folder.iterdir() if path.is_dir() and not is_litter(path.name))
    if empty := sorted(set(folders) - set(class_names)):
        log.warning("%s: these folders hold no images, so they are not classes: %s", folder, some_of(empty))
    numbers = {name: number for number, name in enumerate(class_names)}
    return Listing.of_files(folder, names, [numbers[name or ""] for name in classes], class_names)


def _only_folder(names: list[str]) -> str | None:
    first = names[0].partition("/")[0]
    return first if all(name.startswith(first + "/") for name in names) else None


def _one_folder(folder: Path, names: list[str]) -> Listing:
    """Flat images are unlabelled. A single folder is a class, unless its name says that it merely holds images."""
    inner = _only_folder(names)
    if inner and inner.casefold() not in {*_HOLDER_NAMES, *_SPLIT_NAMES, folder.name.casefold()}:
        return Listing.of_files(folder, names, [0] * len(names), [tidy(inner)])
    return Listing.of_files(folder, names, [-1] * len(names), ())


def _check_are_classes(folder: Path, names: list[str], class_names: tuple[str, ...]) -> None:
    if loose_images := [name for name in names if "/" not in name]:
        raise DataError(
            f"{folder} has images beside its class folders: {some_of(loose_images, 3)}. Move each into its class's "
            "folder or out of the way; if no image has a class, add ':unlabelled' to the path."
        )
    spellings = Counter(map(loose, class_names))
    if alike := [name for name in class_names if spellings[loose(name)] > 1]:
        raise DataError(
            f"{folder} has class folders with nearly the same name: {some_of(alike)}. Merge or rename them."
        )
    if {name.casefold() for name in class_names} <= _SPLIT_NAMES:
        raise DataError(
            f"{folder} holds the splits {some_of(class_names)}, not classes. Give one of them, "
            f"such as {folder / class_names[0]}."
        )


def read_unlabelled_folder(folder: Path) -> Listing:
    """Every image below a folder, however it is arranged."""
    names = [name for name in walk_files(folder) if is_image_name(name)]
    return Listing.of_files(folder, names, [-1] * len(names), ())
