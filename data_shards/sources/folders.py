"""A folder for each class, or one flat folder of unlabelled images."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from data_shards.errors import DataError, log, some_of
from data_shards.file_search import IMAGE_SUFFIXES, images_among, is_litter, walk_files
from data_shards.layout import AUTOMATIC, Layout
from data_shards.names import in_natural_order, loose, tidy
from data_shards.sources.companions import without_companions
from data_shards.sources.concept_table import PREDICATE_MATRIX, read_concept_table
from data_shards.sources.folder_shapes import CAMERA_FOLDER, SPLIT_WORD, check_shape
from data_shards.sources.folder_tables import check_other_tables, own_table, with_own_table
from data_shards.sources.listing import Listing

_HOLDER_NAMES = {"images", "imgs", "img", "photos", "data", "unlabeled", "unlabelled"}


def read_folder(folder: Path, layout: Layout = AUTOMATIC) -> Listing:
    """A folder's images, with classes from its own table if it has one, or else from its folders."""
    folder = folder.absolute()
    names, others = _images_and_others(folder)
    table = own_table(folder, names, others)
    matrices = [folder / name for name in others if name.rpartition("/")[2] == PREDICATE_MATRIX]
    if others := [name for name in others if folder / name not in (table, *matrices)]:
        log.info("%s: passing over files that are not named like images: %s", folder, some_of(others, 3))
    if table:
        return with_own_table(folder, table, names, layout, lambda: _by_folders(folder, names))
    listing = _by_folders(folder, names)
    check_other_tables(folder, names, others, listing)
    if len(matrices) == 1 and listing.class_names:
        concepts = read_concept_table(matrices[0]).join(listing.full_names(), listing.labels, listing.class_names)
        return replace(listing, concepts=concepts)
    return listing


def read_class_folders(folder: Path) -> Listing:
    """The user has said that the first level of folders gives the classes."""
    return _by_folders(folder.absolute(), _images_and_others(folder)[0], is_certain=True)


def read_unlabelled_folder(folder: Path) -> Listing:
    """Every image below a folder, however it is arranged."""
    names = _images_and_others(folder)[0]
    return Listing.of_files(folder.absolute(), names, [-1] * len(names), ())


def _images_and_others(folder: Path) -> tuple[list[str], list[str]]:
    files = list(walk_files(folder))
    if not (names := images_among(folder, files)):
        raise DataError(f"{folder} holds no images. Their names must end in {', '.join(IMAGE_SUFFIXES)}.")
    return without_companions(folder, names), sorted(set(files).difference(names))


def _by_folders(folder: Path, names: list[str], is_certain: bool = False) -> Listing:
    """The first level of folders gives the classes; folders within a class belong to that class."""
    # An archive often unpacks into one folder that wraps the real one.
    while (inner := _only_folder(names)) and any(name.count("/") > 1 for name in names):
        folder, names = folder / inner, [name[len(inner) + 1 :] for name in names]
    if _only_folder(names) or not any("/" in name for name in names):
        return _one_folder(folder, names)

    classes = [tidy(name.partition("/")[0]) if "/" in name else None for name in names]
    class_names = in_natural_order(name for name in classes if name is not None)
    _check_are_distinct(folder, names, class_names)
    if not is_certain:
        check_shape(folder, names)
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
    inner = None if folder.name.casefold() == CAMERA_FOLDER else _only_folder(names)
    if inner and inner.casefold() not in {*_HOLDER_NAMES, folder.name.casefold()} and not SPLIT_WORD.search(inner):
        return Listing.of_files(folder, names, [0] * len(names), [tidy(inner)])
    return Listing.of_files(folder, names, [-1] * len(names), ())


def _check_are_distinct(folder: Path, names: list[str], class_names: tuple[str, ...]) -> None:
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
