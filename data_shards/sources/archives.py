"""Unpacks an archive into the cache, where it is read like any folder."""

import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from data_shards.errors import DataError, plain
from data_shards.file_search import is_litter
from data_shards.progress import waiting
from data_shards.storage import copy_of, make_once, remove_other_copies, unwritable

_FLAG_UTF_8 = 0x800


def unpacked(file: Path, unpack: Callable[[Path], None], what: str = "") -> Path:
    """The cache's folder that `unpack` has filled from the file as it is now."""
    status = file.stat()
    folder = copy_of(
        "unpacked", f"{file.resolve()} {what}", f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    )

    def make() -> None:
        try:
            with (
                tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as own,
                waiting(f"Unpacking {plain(file.name)}"),
            ):
                (partial := Path(own, "content")).mkdir()
                unpack(partial)
                partial.rename(folder)
        except OSError as error:
            if not folder.is_dir():  # or another node was quicker
                raise unwritable(folder, error) from None

    make_once(folder, Path.is_dir, make)
    remove_other_copies(folder)
    return folder


def unpacked_folder(file: Path) -> Path:
    """The content of a zip or a tar, inside any folders that only wrap it."""
    own_place = Path(file.absolute().parent.name, file.name)  # for the set's name in messages

    def unpack(folder: Path) -> None:
        (folder / own_place).mkdir(parents=True)
        try:
            (_unzip if file.suffix.lower() == ".zip" else _untar)(file, folder / own_place)
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError, ValueError) as error:
            cause = "it needs a password" if "encrypted" in str(error) else error
            raise DataError(f"Cannot unpack {file}: {cause}. Get a whole copy, or unpack it yourself.") from None

    folder = unpacked(file, unpack, "files") / own_place
    while len(inside := [path for path in folder.iterdir() if not is_litter(path.name)]) == 1 and inside[0].is_dir():
        folder = inside[0]
    return folder


def _unzip(file: Path, folder: Path) -> None:
    with zipfile.ZipFile(file) as archive:
        _check_room(file, sum(member.file_size for member in archive.infolist()), folder)
        for member in archive.infolist():
            if not member.flag_bits & _FLAG_UTF_8:  # macOS writes UTF-8 without saying so
                with suppress(UnicodeError):
                    member.filename = member.filename.encode("cp437").decode()
            member.filename = member.filename.replace("\\", "/")
            archive.extract(member, folder)


def _untar(file: Path, folder: Path) -> None:
    with tarfile.open(file) as archive:
        members = [member for member in archive if member.isfile()]
        _check_room(file, sum(member.size for member in members), folder)
        archive.extractall(folder, members, filter="data")


def _check_room(file: Path, size: int, folder: Path) -> None:
    if size > shutil.disk_usage(folder).free:
        raise DataError(
            f"{file} unpacks to {size / 2**30:,.1f} GiB, more than the cache has room for. "
            "Set CONCEPTSHIFT_DATA_CACHE to another place."
        )
