"""Keeps the import paths of earlier releases working, without a file at each."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each earlier module, and the modules that hold its names now.
_MOVED = {
    "trainer.engine.batch_norm": ["trainer.batch_norm"],
    "trainer.engine.collectives": ["trainer.collectives"],
    "trainer.engine.run_folder": ["trainer.storage.run_folder"],
    "trainer.engine.splits": ["trainer.building", "trainer.splits"],
    "trainer.evaluation.selection": ["trainer.evaluation.criteria", "trainer.engine.selection"],
    "trainer.explain.commands": ["trainer.commands.model_commands"],
    "trainer.explain.prototypes": ["trainer.evaluation.prototypes"],
    "trainer.models.store": ["trainer.storage.model"],
    "trainer.settings_help": ["trainer.commands.settings_help"],
}


class _EarlierPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:  # type: ignore[override]
        return ModuleSpec(name, self) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for home in _MOVED[module.__name__]:
            names = vars(importlib.import_module(home))
            vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})


def keep_earlier_paths() -> None:
    sys.meta_path.insert(0, _EarlierPaths())
