"""Finds the files that a list or a table names."""

import posixpath
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from data_shards.errors import DataError, some_of
from data_shards.image_files import is_image_name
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
_PROBES = 40
_DEEPEST = 64


def image_folders(file: Path, roots: Sequence[Path]) -> list[Path]:
    """Where the images of a list or table may lie, likeliest first."""
    beside = file.absolute().parent
    folders = [beside, beside / file.stem, beside / "images", *beside.parents[:_LEVELS_ABOVE]]
    folders += [root / inner for root in roots for inner in ("", beside.name, *USUAL_FOLDERS)]
    return list(dict.fromkeys(folder.absolute() for folder in folders if folder.absolute().parent != folder.absolute()))


def normal_path(written: str) -> str:
    """A path with forward slashes and without `.` or repeated slashes."""
    return posixpath.normpath(written.replace("\\", "/"))


def locate(file: Path, entries: Sequence[tuple[int, str]], folders: Sequence[Path]) -> tuple[Path, list[str]]:
    """Picks the folder that holds the paths on these lines of `file`, and spells each as it is on disk.

    A path that is missing stays as written, for `pack` to report with the rest.
    """
    if not entries:
        raise DataError(f"{file} names no images of the part asked for. Use the whole file.")
    paths = [normal_path(written) for _, written in entries]
    for (line, written), path in zip(entries, paths, strict=True):
        if path == ".." or path.startswith("../"):
            raise _leaves(file, line, written)
    finders = [_Finder(folder) for folder in folders if folder.is_dir()]
    # Probing a few is quick; all are tried only for a list whose images are nearly all absent.
    for probes in (paths[:: max(1, len(paths) // _PROBES)], paths):
        hits = [sum(finder.find(path) is not None for path in probes) for finder in finders]
        if any(hits):
            finder = finders[hits.index(max(hits))]
            break
    else:
        if _is_absolute(paths[0]):
            raise _leaves(file, *entries[0])
        raise DataError(
            f"{file}: none of its images was found, such as {paths[0]!r} (line {entries[0][0]}). Looked in "
            f"{some_of(str(finder.folder) for finder in finders) or folders[0]}. Put them in one of these, "
            "or name their folder with --root (data.root in training)."
        )
    names = []
    for (line, written), path in zip(entries, paths, strict=True):
        if (inside := finder.relative(path)) is None:
            raise _leaves(file, line, written)
        names.append(finder.find(path) or inside)
    return finder.folder, names


def _is_absolute(path: str) -> bool:
    return path.startswith("/") or bool(re.match(r"[A-Za-z]:/", path))


def _leaves(file: Path, line: int, written: str) -> DataError:
    return DataError(f"{file}, line {line}: {written!r} leaves the data folder. Write paths relative to that folder.")


class _Finder:
    """Looks for paths below one folder, forgiving letter case as Windows and macOS do, and a missing ending."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._prefix = f"{folder}/"
        self._entries = cache(self._list)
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
        exact, similar = self._entries(parent)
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
