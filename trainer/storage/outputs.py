"""A command's output replaces nothing but its own earlier output."""

import contextlib
import filecmp
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from data_shards.own_outputs import is_edited, is_replaceable, remember
from trainer.errors import InputError
from trainer.plumbing.files import written


def check_is_no_input(out: Path, inputs: Iterable[str | os.PathLike[str]], flag: str = "--out") -> None:
    for given in inputs if out.is_file() else ():
        with contextlib.suppress(OSError):
            if out.samefile(given):
                raise InputError(f"{flag}: {out} is also an input of this command. Choose another name.")


def check_output(out: Path, begins: bytes | None = None) -> None:
    """Call before long work. A file of unknown origin that `begins` so passes, since it may prove to be the same."""
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a file.")
    if is_replaceable(out):
        return
    with out.open("rb") as earlier:
        if begins is None or is_edited(out) or earlier.read(len(begins)) != begins:
            raise _would_be_lost(out)


@contextlib.contextmanager
def output(out: Path, begins: bytes | None = None) -> Iterator[BinaryIO]:
    """As `written`. The file is looked at again in the end, for somebody may have saved it meanwhile."""
    check_output(out, begins)
    with written(out) as stream:
        yield stream
        stream.flush()
        if not is_replaceable(out) and not filecmp.cmp(stream.name, out, shallow=False):
            raise _would_be_lost(out)
    remember(out)


def _would_be_lost(out: Path) -> InputError:
    why = "has been changed since it was written" if is_edited(out) else "exists, and may hold somebody's work"
    return InputError(f"--out: {out} {why}. Choose another name, or remove it first.")
