"""A digest of the code that a user wrote for a method, so that an edit can be noticed."""

import contextlib
import hashlib
import inspect
import sys
from pathlib import Path
from types import ModuleType

_NOT_THE_USERS = {"trainer", "data_shards", "concept_kernels", "torch", "__main__", *sys.stdlib_module_names}


def digest_of_source(method: type) -> str:
    """Covers its module and those of its bases, and the user's modules whose functions or classes they import."""
    # A notebook has no file, and a script holds more than the method. Their functions still have their text.
    members = (value for kind in method.__mro__ if kind.__module__ == "__main__" for value in vars(kind).values())
    digest = hashlib.sha256()
    for part in (*(getattr(value, "__func__", value) for value in members), *_users_modules(method)):
        with contextlib.suppress(OSError, TypeError):
            digest.update(inspect.getsource(part).encode())
    return digest.hexdigest()


def _users_modules(method: type) -> list[ModuleType]:
    waiting = [kind.__module__ for kind in method.__mro__]
    own_packages = {name.partition(".")[0] for name in waiting}
    found: dict[str, ModuleType] = {}
    while waiting:
        name = waiting.pop()
        package, module = name.partition(".")[0], sys.modules.get(name)
        if name in found or module is None or package in _NOT_THE_USERS:
            continue
        if package in own_packages or not _is_installed(module):
            found[name] = module
            waiting += _modules_named_in(module)
    return [found[name] for name in sorted(found)]


def _is_installed(module: ModuleType) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(vars(module).get("__file__") or "").parts)


def _modules_named_in(module: ModuleType) -> list[str]:
    values = list(vars(module).values())
    modules = [value.__name__ for value in values if inspect.ismodule(value)]
    return modules + [str(getattr(value, "__module__", "")) for value in values if callable(value)]
