"""Recognises what a spec, `PATH[:PART]`, names."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import islice
from pathlib import Path

from data_shards.errors import DataError, some_of
from data_shards.file_search import is_image_name, is_litter, walk_files
from data_shards.layout import AUTOMATIC, Layout
from data_shards.manifest import MANIFEST_FILE, SAMPLES_FILE, is_packed
from data_shards.sources import birds, demo, digits, shards, skincon
from data_shards.sources.archives import unpacked_folder
from data_shards.sources.folder_tables import own_table_headings
from data_shards.sources.folders import read_class_folders, read_folder, read_unlabelled_folder
from data_shards.sources.headings import CLASS_HEADINGS, CLASS_NUMBER_HEADINGS, PATH_HEADINGS, SUBJECT_HEADINGS, heading
from data_shards.sources.hub import HubName, is_hub_name, patterns_of
from data_shards.sources.listing import Listing, Source
from data_shards.sources.lists import list_headings, read_list
from data_shards.sources.parquet import files_of_split, image_columns, parquet_source
from data_shards.sources.paths import image_folders
from data_shards.sources.records import spaced_header
from data_shards.sources.tables import UNLABELLED_PARTS, read_image_table, table_headings
from data_shards.sources.text import TABLE_SUFFIXES, first_lines
from data_shards.storage import RECEIPTS_FOLDER, cache_folder

_ILLUSTRATIONS = 3
_LIST_SUFFIXES = (".txt", ".lst", ".list", "")
SET_SUFFIXES = (".zip", ".arrow", *shards.TAR_SUFFIXES, *TABLE_SUFFIXES, *filter(None, _LIST_SUFFIXES))


@dataclass(frozen=True)
class NamedSet:
    """A public data set with a layout of its own."""

    name: str
    parts: tuple[str, ...]
    """The first is the default."""
    folders: tuple[str, ...]
    """Where it usually lies below the data root."""
    holds: Callable[[Path], object]
    part_of: Callable[[Path], str | None]
    """Recognises one of the set's own files."""
    source: Callable[[Path, str, Sequence[Path]], Source]
    downloadable: bool = False

    def open(self, folder: Path, part: str | None, roots: Sequence[Path]) -> Source:
        return self.source(folder, _chosen_part(self.name, part, self.parts), roots)


NAMED_SETS = (
    *(
        NamedSet(s.name, tuple(s.files), (s.name, s.name.upper()), s.holds, s.part_of, s.source, downloadable=True)
        for s in (digits.MNIST, digits.USPS, digits.SVHN)
    ),
    NamedSet(
        "mnistm",
        ("train", "test"),
        ("mnist_m", "mnistm", "mnist-m", "MNIST-M", "mnist_m/mnist_m"),
        digits.holds_mnist_m,
        digits.mnist_m_part_of,
        digits.mnist_m_source,
    ),
    NamedSet("cub", ("train", "test"), birds.CUB_FOLDERS, birds.cub_folder, lambda _: None, birds.cub_source),
    NamedSet(
        "waterbirds",
        ("source", "target", "validation", "source200", "target200", "validation200"),
        (*birds.WATERBIRDS_FOLDERS, "lists/waterbirds"),
        birds.holds_waterbirds,
        lambda file: "source" if file.name == "metadata.csv" and birds.holds_waterbirds(file.parent) else None,
        birds.waterbirds_source,
    ),
    NamedSet(
        "skincon",
        tuple(skincon.TONE_LISTS),
        (*skincon.FOLDERS, "lists/skincon"),
        skincon.holds_skincon,
        skincon.skincon_part_of,
        skincon.skincon_source,
    ),
)


def resolve(spec: str, root: Path | None, layout: Layout = AUTOMATIC) -> Source:
    """A relative path is looked for under `root`, then in the working directory."""
    if not spec.strip():
        raise DataError("The data's path is empty. Give a folder, a list, a table, shards or a named set.")
    if is_hub_name(spec):
        return _hub_source(HubName.of(spec), layout)
    if re.match(r"pipe:|[A-Za-z][A-Za-z0-9+]*://", spec):
        return shards.url_source(spec, layout)
    try:
        return _resolve_local(spec, [root.absolute()] if root else [], layout)
    except (OSError, RuntimeError) as error:
        raise DataError(f"Cannot read {spec}: {error}.") from None


def _hub_source(name: HubName, layout: Layout) -> Source:
    """Its files are read as they would be in a folder."""
    origin = f"hf:{name.repo}"
    patterns = patterns_of(None if name.part in UNLABELLED_PARTS else name.part)

    @cache
    def folder() -> Path:
        if tables := [Path(origin, file) for file in name.file_names() if _is_parquet(file) and "metadata" not in file]:
            files_of_split(Path(origin), tables, name.part)  # refuses before anything large is fetched
        return name.fetch("dataset", patterns)

    def own_files() -> list[str]:
        """The cache's folder also holds the other splits that were ever fetched."""
        found = walk_files(folder()) if folder().is_dir() else ()
        return [file for file in found if any(fnmatchcase(file, pattern) for pattern in patterns)]

    @cache
    def inner() -> Source:
        if not (files := own_files()):
            raise DataError(f"{origin} has no split {name.part!r}. Its page on the Hub lists those that it has.")
        archives = [file for file in files if file.lower().endswith(".zip")]
        is_one_zip = len(archives) == 1 and files_unless_images(folder()) and not any(map(is_set_file, files))
        if is_one_zip:  # with a split, only an archive that is named for it was fetched
            return _recognise(folder() / archives[0], name.part if name.part in UNLABELLED_PARTS else None, (), layout)
        return _recognise(folder(), name.part, (), layout)

    def read() -> Listing:
        place = str(folder())
        try:
            return replace(inner().read(), origin=origin)
        except DataError as error:
            raise type(error)(str(error).replace(place, origin)) from None

    return Source(
        f"{layout.key}{origin}@{name.revision or ''}:{name.part or ''}",
        read,
        lambda: [folder() / file for file in own_files()],
        headings=lambda: (inner().headings or list)(),
    )


def _resolve_local(spec: str, roots: list[Path], layout: Layout) -> Source:
    places = [*roots, Path.cwd()]

    def find(text: str) -> Path | None:
        return next((path for place in places if (path := place / Path(text).expanduser()).exists()), None)

    name, _, part = spec.rpartition(":") if ":" in spec and not find(spec) else (spec, "", "")
    path = find(name) if name else None
    if name == "demo" and (part or path is None):
        return demo.demo_source(_chosen_part(name, part, tuple(demo.PARTS)))
    for named in NAMED_SETS:
        if name.casefold() in (named.name, named.folders[0]) and (source := _named(named, part, path, roots, places)):
            return source
    if path:
        return _recognise(path, part or None, roots, layout)
    if re.search(r"[{}*]", spec) and (tars := shards.local_tars(spec, places)):
        return shards.tar_source(tars, layout)
    raise DataError(_not_found(name or spec, places))


def _named(named: NamedSet, part: str, path: Path | None, roots: list[Path], places: list[Path]) -> Source | None:
    """None if the name is that of the user's own folder, in another layout."""
    for folder in (place / inner for place in places for inner in named.folders):
        if named.holds(folder):
            return named.open(folder, part, roots)
    if path and (
        path.is_file() or any(is_image_name(name) or _is_tar(name) or _is_parquet(name) for name in walk_files(path))
    ):
        return None
    if named.downloadable:
        return named.open((roots[0] if roots else cache_folder() / "downloads") / named.name, part, roots)
    raise DataError(
        f"{named.name} was not found at {places[0] / named.folders[0]}, and cannot be downloaded for you. "
        "Put it there, or name the folder that holds it with --root (data.root in training)."
    )


def _recognise(path: Path, part: str | None, roots: Sequence[Path], layout: Layout) -> Source:
    if path.name == MANIFEST_FILE and is_packed(path.parent):
        path = path.parent
    if path.is_dir() and is_packed(path):
        return _without_parts(shards.packed_source(str(path), lambda: path), path, part)
    for named in NAMED_SETS:
        if path.is_dir() and named.holds(path):
            return named.open(path, part, roots)
        if own_part := named.part_of(path):
            return named.open(path.parent, part or own_part, roots)
    return (_recognise_folder if path.is_dir() else _recognise_file)(path, part, roots, layout)


def _recognise_folder(folder: Path, part: str | None, roots: Sequence[Path], layout: Layout) -> Source:
    identity = f"{layout.key}{folder.resolve()}"
    if part and part not in UNLABELLED_PARTS and (folder / part).is_dir():
        return _recognise(folder / part, None, roots, layout)
    if part == "folders":
        return Source(f"{identity}:folders", lambda: read_class_folders(folder))
    if (folder / RECEIPTS_FOLDER).is_dir():
        raise DataError(f"{folder} is only partly packed. Run the same pack command again to finish it.")
    if (folder / SAMPLES_FILE).exists():
        raise DataError(f"{folder} has lost its {MANIFEST_FILE}. Copy or pack the set again.")
    if others := files_unless_images(folder):
        if tars := [folder / name for name in others if _is_tar(name) and "/" not in name]:
            if part in UNLABELLED_PARTS:
                part, layout = None, replace(layout, label_column=())
            return _without_parts(shards.tar_source(tars, layout), folder, part)
        if files := [folder / name for name in others if _is_parquet(name) and image_columns(folder / name)]:
            return parquet_source(folder, files, part, layout)
    if part in UNLABELLED_PARTS:
        return Source(f"{identity}:unlabelled", lambda: read_unlabelled_folder(folder))
    source = Source(identity, lambda: read_folder(folder, layout), headings=lambda: own_table_headings(folder, layout))
    return _without_parts(source, folder, part)


def _recognise_file(file: Path, part: str | None, roots: Sequence[Path], layout: Layout) -> Source:
    suffix, folders = file.suffix.lower(), image_folders(file, roots)
    identity = f"{layout.key}{' '.join(map(str, roots))} {file.resolve()}"
    if suffix == ".zip" or _is_tar(file.name):
        inner = cache(lambda: _recognise(unpacked_folder(file), part, (), layout))
        if suffix != ".zip" and not part:
            return shards.tar_source([file], layout, lambda: inner().read())
        return Source(
            f"{identity}:{part or ''}",
            lambda: inner().read(),
            lambda: [file],
            headings=lambda: (inner().headings or list)(),
        )
    if _is_parquet(file.name) and image_columns(file):
        return parquet_source(file.parent, [file], part, layout)
    if suffix in TABLE_SUFFIXES or (suffix in _LIST_SUFFIXES and _has_table_header(file, layout)):
        return Source(
            f"{identity}:{part or ''}",
            lambda: read_image_table(file, folders, part, layout),
            headings=lambda: table_headings(file, layout),
        )
    if suffix in _LIST_SUFFIXES:
        if part in UNLABELLED_PARTS:
            part, layout = None, replace(layout, label_column=())
        source = Source(identity, lambda: read_list(file, folders, layout), headings=lambda: list_headings(file))
        return _without_parts(source, file, part)
    if is_image_name(file.name):
        raise DataError(f"{file} is a single image. Give the folder that holds the images.")
    raise DataError(
        f"{file} is not a kind of file that can be read. Give a folder, a list (.txt), a table (.csv, .xlsx, "
        ".parquet, .jsonl), a .zip or a .tar; save another spreadsheet as CSV, and unpack another archive."
    )


def files_unless_images(folder: Path) -> list[str]:
    """The files of a folder that may be a set of tars or Parquet files. Such a set has at most a few pictures."""
    pictures = len(list(islice(filter(is_image_name, walk_files(folder, in_order=False)), _ILLUSTRATIONS + 1)))
    return (
        [name for name in walk_files(folder) if not pictures or _is_parquet(name)] if pictures <= _ILLUSTRATIONS else []
    )


def _is_parquet(name: str) -> bool:
    """Or an Arrow file of `save_to_disk`, beside which `map` leaves caches of its own."""
    return name.lower().endswith(".parquet") or (name.endswith(".arrow") and not Path(name).name.startswith("cache-"))


def is_set_file(name: str) -> bool:
    """Whether a file may hold many images, or a part of a set."""
    return _is_parquet(name) or _is_tar(name)


def _is_tar(name: str) -> bool:
    return name.lower().endswith(shards.TAR_SUFFIXES)


def _has_table_header(file: Path, layout: Layout) -> bool:
    named = [name for name in (*layout.names("image_column"), *layout.names("label_column")) if not name.isdecimal()]
    known, lines = set(map(heading, (*PATH_HEADINGS, *named))), first_lines(file)
    # A row of data may have a class such as "photo", but it also names an image.
    rows = [[cell.strip("\"' \n") for cell in re.split(r"[,;\t|]", line)] for line in lines[:20]]
    if any(len(cells) > 2 and any(map(is_image_name, cells)) for cells in rows):  # more than a path and a label
        known |= set(map(heading, (*CLASS_HEADINGS, *CLASS_NUMBER_HEADINGS, *SUBJECT_HEADINGS)))
    return bool(spaced_header(lines)) or any(
        len(cells) > 1 and known & set(map(heading, cells)) and not any(map(is_image_name, cells)) for cells in rows
    )


def _without_parts(source: Source, path: Path, part: str | None) -> Source:
    if part:
        raise DataError(f"{path} has no part {part!r}. Leave out the colon and what follows it.")
    return source


def _chosen_part(name: str, part: str | None, parts: Sequence[str]) -> str:
    if (chosen := next((known for known in parts if not part or known.casefold() == part.casefold()), None)) is None:
        raise DataError(f"{name} has no part {part!r}. Choose from {some_of(parts)}.")
    return chosen


def _not_found(name: str, places: Sequence[Path]) -> str:
    path = Path(name).expanduser()
    where = "" if path.is_absolute() else " in " + " or ".join(dict.fromkeys(map(str, places)))
    beside = [place / path.parent for place in places if (place / path.parent).is_dir()]
    options = [str(path.parent / entry.name) for folder in beside for entry in folder.iterdir()]
    options = [option for option in options if not is_litter(Path(option).name)]
    options += ["demo", *(named.name for named in NAMED_SETS)]
    by_name = {Path(option).name: option for option in options}
    close = difflib.get_close_matches(path.name, by_name, n=1, cutoff=0.75)
    mend = f"Did you mean {by_name[close[0]]}?" if close else "Check the path, or set --root (data.root in training)."
    return f"{name} does not exist{where}. {mend}"
