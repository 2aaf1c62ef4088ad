"""Finds a method by its name: a file here or in baselines/, or a user's own as `package.module:Class`."""

from __future__ import annotations

import functools
import importlib
import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from pydantic import create_model

from trainer.config import Section
from trainer.errors import InputError, nearest
from trainer.methods._settings import settings_module
from trainer.methods._source import digest_of_source

if TYPE_CHECKING:
    from trainer.methods.base import Method

_FOLDER = Path(__file__).parent
_given_classes: dict[str, type] = {}


@functools.cache
def method_files() -> dict[str, Path]:
    """Of the shipped methods."""
    files = [*sorted(_FOLDER.glob("*.py")), *sorted(_FOLDER.glob("baselines/*.py"))]
    return {
        file.stem: file for file in files if file.stem not in ("base", "building") and not file.stem.startswith("_")
    }


def is_users_method(name: str) -> bool:
    return ":" in name


def name_of(method: str | type) -> str:
    """The name of a method that may be given as a class. That name then finds it, even if no import could."""
    if isinstance(method, str):
        return method
    if shipped := _shipped_name(method):
        return shipped
    name = f"{method.__module__}:{method.__name__}"
    _given_classes[name] = method
    return name


def not_imported(origin: Path, name: str) -> InputError:
    return InputError(
        f"{origin} is of the method {name[:200]!r}, and opening a run never imports code that it names. "
        f"If you have that code and trust it, add --method {shlex.quote(name[:200])} (in Python, method=)."
    )


def method_class(name: str) -> type[Method]:
    if is_users_method(name):
        return _users_class(name)
    _check_shipped(name)
    parts = method_files()[name].relative_to(_FOLDER).with_suffix("").parts
    (found,) = _methods_in(importlib.import_module(".".join([__name__, *parts]))).values()
    return found


def settings_class(name: str) -> type[Section]:
    """The `Settings` inside the method's class or beside it in its module, with those of its base classes."""
    if not is_users_method(name):
        _check_shipped(name)
        if b"\nclass Settings(" in method_files()[name].read_bytes():
            return _settings_module(name).Settings
    sections: list[type[Section]] = []
    for kind in method_class(name).__mro__:
        found = vars(kind).get("Settings", getattr(sys.modules.get(kind.__module__), "Settings", Section))
        if not (isinstance(found, type) and issubclass(found, Section)):
            raise InputError(f"method: the Settings of {name} must be a subclass of trainer.config.Section.")
        if not any(issubclass(nearer, found) for nearer in sections):
            sections = [*(nearer for nearer in sections if not issubclass(found, nearer)), found]
    return sections[0] if len(sections) == 1 else create_model("Settings", __base__=tuple(sections))


@functools.cache
def _settings_module(name: str) -> ModuleType:
    return settings_module(method_files()[name], _settings_module)


def source_digest(name: str) -> str | None:
    return digest_of_source(method_class(name)) if is_users_method(name) else None


def shipped_base(name: str) -> str | None:
    """The shipped method that this one is or builds on, whose recipes therefore suit it."""
    if not is_users_method(name):
        return name
    return next(filter(None, map(_shipped_name, method_class(name).__mro__)), None)


def _shipped_name(kind: type) -> str | None:
    name = kind.__module__.rpartition(".")[2]
    return name if kind.__module__.startswith(f"{__name__}.") and name in method_files() else None


def _check_shipped(name: str) -> None:
    if name not in method_files():
        raise InputError(
            f"method: there is no {name!r}.{nearest(name, method_files())} The methods are "
            f"{', '.join(method_files())}. Your own is written package.module:Class."
        )


def _methods_in(module: ModuleType) -> dict[str, type[Method]]:
    return {
        name: value for name, value in vars(module).items() if _is_method(value) and value.__module__ == module.__name__
    }


def _is_method(value: object) -> bool:
    from trainer.methods.base import Method

    return isinstance(value, type) and issubclass(value, Method)


def _users_class(name: str) -> type[Method]:
    module_name, _, class_name = name.partition(":")
    found = _given_classes.get(name)
    if found is None:
        if not re.fullmatch(r"\w+(\.\w+)*:\w+", name) or module_name.endswith(".py"):
            raise InputError(f"method: write {name!r} as package.module:Class, with dots and without .py.")
        module = _users_module(module_name)
        if (found := getattr(module, class_name, None)) is None:
            hint = nearest(class_name, _methods_in(module))
            raise InputError(f"method: {module_name} has no class {class_name}.{hint}")
    if not _is_method(found):
        raise InputError(f"method: {name} is not a subclass of trainer.methods.base.Method.")
    return found


def _users_module(name: str) -> ModuleType:
    """An error inside the module is its author's to see, so it keeps its traceback."""
    if name not in sys.modules:
        if (here := str(Path.cwd())) not in sys.path:
            sys.path.append(here)  # last, so that it hides no library
        importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"method: there is no module {name}. Install it, put its folder in PYTHONPATH, or work in that folder."
        ) from None
