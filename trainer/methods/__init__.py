"""Finds methods: every file here or in baselines/ is one, named after the file."""

from __future__ import annotations

import ast
import functools
import importlib
import typing
from pathlib import Path
from typing import TYPE_CHECKING

from trainer import config
from trainer.errors import InputError, nearest

if TYPE_CHECKING:
    from trainer.methods.base import Method

_FOLDER = Path(__file__).parent


@functools.cache
def method_files() -> dict[str, Path]:
    files = [*sorted(_FOLDER.glob("*.py")), *sorted(_FOLDER.glob("baselines/*.py"))]
    return {file.stem: file for file in files if file.stem != "base" and not file.stem.startswith("_")}


def _file(name: str) -> Path:
    if name not in method_files():
        known = ", ".join(method_files())
        raise InputError(f"method: there is no {name!r}.{nearest(name, method_files())} The methods are {known}.")
    return method_files()[name]


def method_class(name: str) -> type[Method]:
    """The `Method` subclass that the method's file defines."""
    from trainer.methods.base import Method

    module = importlib.import_module(".".join([__name__, *_file(name).relative_to(_FOLDER).with_suffix("").parts]))
    (found,) = (
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Method) and value.__module__ == module.__name__
    )
    return found


@functools.cache
def settings_class(name: str) -> type[config.Section]:
    """The `Settings` class of the method's file, defined without running the rest of that file.

    The rest imports torch, which takes seconds; help and mistakes in the settings should not wait for it.
    So a `Settings` class may use only the names of `typing` and `trainer.config`.
    """
    file = _file(name)
    tree = ast.parse(file.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Settings"]
    names = {**vars(typing), **vars(config), "Settings": config.Section}
    exec(compile(tree, file, "exec", dont_inherit=True), names)
    return names["Settings"]
