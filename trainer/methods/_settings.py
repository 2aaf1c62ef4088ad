"""Reads a shipped method's `Settings` from its file without importing it, so that help need not wait for torch."""

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

_QUICK_IMPORTS = ("typing", "pydantic", "trainer.config")


def settings_module(file: Path, of_method: Callable[[str], ModuleType]) -> ModuleType:
    """A module with only the file's docstring and `Settings`, whose bases may be written `other_method.Settings`."""
    module = sys.modules[f"{__name__}.{file.stem}"] = ModuleType(f"{__name__}.{file.stem}")
    tree = ast.parse(file.read_bytes())
    module.__file__, module.__doc__ = str(file), ast.get_docstring(tree)  # pydantic finds the fields' texts by the file
    tree.body = [
        node
        for node in tree.body
        if (isinstance(node, ast.ImportFrom) and node.module in _QUICK_IMPORTS)
        or (isinstance(node, ast.ClassDef) and node.name == "Settings")
    ]
    for base in getattr(tree.body[-1], "bases", ()):
        if isinstance(base, ast.Attribute):
            setattr(module, ast.unparse(base.value), of_method(ast.unparse(base.value)))
    exec(compile(tree, file, "exec", dont_inherit=True), vars(module))
    return module
