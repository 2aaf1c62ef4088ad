"""Finds the files that a list or a table names."""

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

from data_shards.errors import DataError, log, some_of
from data_shards.file_search import is_image_name, walk_files
from data_shards.names import loose

USUAL_FOLDERS = (
    "office_home",
    "office-home",
    "OfficeHome",
    "OfficeHomeDataset_10072016",
    "office_home/OfficeHomeDataset_10072016",
    "domainnet",
    "DomainNet",
    "domain_net",
    "multi",
    "visda2017",
    "visda2017/train",
    "visda2017/validation",
    "pacs",
)
# Office-Home's lists call its last domain Real; the archives do not.
_OTHER_NAMES = {"real": ("real world", "realworld"), "real world": ("real", "realworld")}
_LEVELS_ABOVE = 3
_LEVELS_BELOW = 3
_PROBES = 40
_DEEPEST = 64


def image_folders(file: Path, roots: Sequence[Path]) -> list[Path]:
    """Where the images of a list or table may lie, likeliest first."""
    beside = file.absolute().parent
    folders = [beside, beside / file.stem, beside / "images", *beside.parents[:_LEVELS_ABOVE]]
    folders += [root / inner for root in roots for inner in ("", beside.name, *USUAL_FOLDERS)]
    folders += [beside.parent / "images", beside / f"{file.stem}_images"]
    return list(dict.fromkeys(folder.absolute() for folder in folders if folder.absolute().parent != folder.absolute()))


def normal_path(written: str) -> str:
    """A path with forward slashes and without `.` or repeated slashes."""
    return posixpath.normpath(written.replace("\\", "/"))


def locate(file: Path, entries: Sequence[tuple[int, str]], folders: Sequence[Path]) -> tuple[Path, list[str]]:
    """`find_files` for pairs of a line number and a path."""
    return find_files(file, [line for line, _ in entries], [written for _, written in entries], folders)


def find_files(
    file: Path, lines: Sequence[int], written: Sequence[str], folders: Sequence[Path]
) -> tuple[Path, list[str]]:
    """Picks the folder that holds the paths on these lines of `file`, and spells each as it is on disk.

    A path that is missing stays as written, for `pack` to report with the rest.
    """
    if not written:
        raise DataError(f"{file} names no images of the part asked for. Use the whole file.")
    paths = [same_object(normal_path(path), path) for path in written]
    for row, path in enumerate(paths):
        if path == ".." or path.startswith("../"):
            raise _leaves(file, lines[row], written[row])
    finders = [_Finder(folder) for folder in folders if folder.is_dir()]
    finder = _best(file, finders, _spread(paths))
    if finder is None and (moved := _without_foreign_start(file, paths, finders)):
        finder, paths = moved
    if finder is None and (below := _Below(file).locate(paths)):
        return below
    # Probing a few is quick; all are tried only for a list whose images are nearly all absent.
    if (finder := finder or _best(file, finders, paths)) is None:
        if _is_absolute(paths[0]):
            raise _leaves(file, lines[0], written[0])
        raise DataError(
            f"{file}: none of its images was found, such as {paths[0]!r} (line {lines[0]}). Looked in "
            f"{some_of(str(finder.folder) for finder in finders) or folders[0]}. Put them in one of these, "
            "or name their folder with --root (data.root in training)."
        )
    for row, path in enumerate(paths):
        if (inside := finder.relative(path)) is None:
            raise _leaves(file, lines[row], written[row])
        paths[row] = same_object(finder.find(path) or inside, path)
    return finder.folder, paths


def finds_any(written: Sequence[str], folders: Sequence[Path]) -> bool:
    """Whether one of the folders holds one of these paths."""
    finders = [_Finder(folder) for folder in folders if folder.is_dir()]
    return any(finder.find(normal_path(path)) for finder in finders for path in written)


def columns_naming_images(file: Path, columns: Mapping[int, Sequence[str]], folders: Sequence[Path]) -> list[int]:
    """The columns of which most of the given cells name an image, each another."""
    finders, below = [_Finder(folder) for folder in folders if folder.is_dir()], _Below(file)

    def names_images(paths: set[str], count: int) -> bool:
        if any(2 * sum(is_image_name(finder.find(path) or "") for path in paths) > count for finder in finders):
            return True
        return 2 * sum(bool(below.places_of(path)) for path in paths) > count

    return [
        i for i, cells in columns.items() if names_images({normal_path(cell) for cell in cells if cell}, len(cells))
    ]


def same_object(new: str, old: str) -> str:
    """`new`, without a second copy in memory if it equals `old`."""
    return old if new == old else new


def _spread(paths: Sequence[str]) -> Sequence[str]:
    return paths[:: max(1, len(paths) // _PROBES)]


def _best(file: Path, finders: Sequence["_Finder"], probes: Sequence[str]) -> "_Finder | None":
    """The first of the folders that hold most of the probes."""
    hits = [sum(finder.find(path) is not None for path in probes) for finder in finders]
    if not any(hits):
        return None
    best, *rivals = (finder for finder, count in zip(finders, hits, strict=True) if count == max(hits))
    probe, name = next((path, name) for path in probes if (name := best.find(path)))
    for rival in rivals:
        if (other := rival.find(probe)) and (rival.folder / other).resolve() != (best.folder / name).resolve():
            if best.folder not in (file.absolute().parent, file.absolute().with_suffix("")):
                raise _two_folders(file, [best.folder, rival.folder])
            log.warning(
                "%s: its images are taken from %s, but %s has files of the same names. For those, start the paths "
                "with that folder",
                *(file, best.folder, rival.folder),
            )
    return best


def _without_foreign_start(
    file: Path, paths: Sequence[str], finders: Sequence["_Finder"]
) -> tuple["_Finder", list[str]] | None:
    """Finds the images of a table that was written on another machine, below the folders that all its paths share."""
    if not all(map(_is_absolute, paths)) or any(map(os.path.lexists, _spread(paths))):
        return None
    shared = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071 - it is cut at its slashes below
    for end in [match.end() for match in re.finditer("/", shared)][:_DEEPEST]:
        if finder := _best(file, finders, [path[end:] for path in _spread(paths)]):
            log.warning("%s: its paths start with %r, which is read as %s", file, shared[:end], finder.folder)
            return finder, [path[end:] for path in paths]
    return None


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or bool(re.match(r"[A-Za-z]:/", path))


def _two_folders(file: Path, folders: Sequence[Path]) -> DataError:
    return DataError(
        f"{file}: its images could be those in any of {some_of(map(str, folders))}. Start the paths with the right "
        "folder, or move the table into it."
    )


def _leaves(file: Path, line: int, written: str) -> DataError:
    return DataError(f"{file}, line {line}: {written!r} leaves the data folder. Write paths relative to that folder.")


class _Finder:
    """Looks for paths below one folder, forgiving letter case as Windows and macOS do, and a missing ending."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix = f"{folder}/"
        self._listed: dict[str, tuple[set[str], dict[str, list[str]]]] = {}
        self._subfolder = cache(self._find)

    def relative(self, path: str) -> str | None:
        if not _is_absolute(path):
            return path
        return path.removeprefix(self._prefix) if path.startswith(self._prefix) else None

    def find(self, path: str) -> str | None:
        inside = self.relative(path)
        return None if inside is None or inside.count("/") > _DEEPEST else self._find(inside)

    def _find(self, path: str) -> str | None:
        above, _, name = path.rpartition("/")
        if (parent := self._subfolder(above) if above else "") is None:
            return None
        if parent not in self._listed:
            # An index of the folder costs far more memory than its names, so it waits for the first miss.
            as_written = f"{parent}/{name}" if parent else name
            if name not in ("", ".", "..") and os.path.lexists(self._prefix + as_written):
                return as_written
            self._listed[parent] = self._list(parent)
        exact, similar = self._listed[parent]
        if name not in exact:
            spellings = (loose(name), *_OTHER_NAMES.get(loose(name), ()))
            matches = next((similar[spelling] for spelling in spellings if spelling in similar), [])
            if len(matches) != 1:
                return None
            name = matches[0]
        return f"{parent}/{name}" if parent else name

    def _list(self, inside: str) -> tuple[set[str], dict[str, list[str]]]:
        try:
            exact = {path.name for path in (self.folder / inside).iterdir()}
        except OSError:
            exact = set()
        similar: dict[str, list[str]] = {}
        for name in exact:
            similar.setdefault(loose(name), []).append(name)
            if is_image_name(name):
                similar.setdefault(loose(name.rpartition(".")[0]), []).append(name)
        return exact, similar


class _Below:
    """The images in any folder near a table's own, by the ends of their paths."""

    def __init__(self, file: Path) -> None:
        self.file, self.folder = file, file.absolute().parent

    @cached_property
    def _by_name(self) -> dict[str, list[str]]:
        by_name = defaultdict(list)
        with suppress(DataError):  # a folder that cannot be read is not one that the table means
            for path in filter(is_image_name, walk_files(self.folder, _LEVELS_BELOW)):
                name = loose(path.rpartition("/")[2])
                by_name[name].append(path)
                by_name[name.rpartition(".")[0]].append(path)
        return by_name

    def places_of(self, path: str) -> dict[str, str]:
        """Each folder from which the path leads to an image, and that image."""
        *folders, name = map(loose, path.split("/"))
        places = {}
        for found in self._by_name.get(name, ()):
            parts = found.split("/")
            if (start := len(parts) - 1 - len(folders)) >= 0 and list(map(loose, parts[start:-1])) == folders:
                places["".join(f"{part}/" for part in parts[:start])] = found
        return places

    def locate(self, paths: Sequence[str]) -> tuple[Path, list[str]] | None:
        """In the one folder that has all that are there, or else wherever each has its only namesake."""
        places = list(map(self.places_of, paths))
        counts = Counter(place for options in places for place in options)
        if not (found := sum(map(bool, places))):
            return None
        if len(whole := [place for place, count in counts.items() if count == found]) == 1:
            names = (options.get(whole[0], whole[0] + path) for options, path in zip(places, paths, strict=True))
            return self.folder / whole[0], [name.removeprefix(whole[0]) for name in names]
        if rivals := whole or next((list(options) for options in places if len(options) > 1), []):
            raise _two_folders(self.file, [self.folder / place for place in rivals])
        return self.folder, [next(iter(options.values()), path) for options, path in zip(places, paths, strict=True)]
