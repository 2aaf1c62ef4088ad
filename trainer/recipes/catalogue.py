"""The shipped recipes: the files in configs/, and each task of configs/catalogue.yaml times its presets."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from trainer.config import Data
from trainer.errors import InputError, nearest
from trainer.methods import method_files

_PACKAGE = Path(__file__).parents[1]
OTHERS = "others"
_SET_BY_A_TASK = {"source", "target", "test", "labelled", "validation", "extra_classes", "drop_overlap"}


def shipped_folder(installed_name: str, checkout_name: str) -> Path:
    """A folder that a wheel holds inside the package and a checkout holds beside it."""
    installed = _PACKAGE / installed_name
    return installed if installed.is_dir() else _PACKAGE.parent / checkout_name


RECIPES = shipped_folder("recipe_files", "configs")
_CATALOGUE = RECIPES / "catalogue.yaml"


class _Family(BaseModel, extra="forbid"):
    """Tasks that share their presets: every ordered pair of `domains`, and the single `tasks`."""

    name: str = ""
    domains: dict[str, str] = {}
    """Each domain's word in a task's name, and in `data`."""
    data: dict[str, str] = {}
    as_source: dict[str, dict[str, Any]] = {}
    tasks: dict[str, dict[str, Any]] = {}
    forms: dict[str, dict[str, str | dict[str, Any]]]

    def all_tasks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        yield from self.tasks.items()
        for source, target in itertools.permutations(self.domains, 2):
            words = {"source": self.domains[source], "target": self.domains[target]}
            data = {key: text.format(**words) for key, text in self.data.items()}
            yield self.name.format(source=source, target=target), data | self.as_source.get(source, {})


class _Form(NamedTuple):
    task: str
    data: dict[str, Any]
    by_method: dict[str, str | dict[str, Any]]


@functools.cache
def _forms() -> dict[str, _Form]:
    """By the task's name and the form's ending."""
    forms = {}
    for family in map(_Family.model_validate, yaml.safe_load(_CATALOGUE.read_bytes()).values()):
        for (task, data), (ending, entries) in itertools.product(family.all_tasks(), family.forms.items()):
            by_method = {method: entry for methods, entry in entries.items() for method in methods.split()}
            forms[task + ending] = _Form(task, data, by_method)
    return forms


def _file_names() -> list[str]:
    files = (file for file in RECIPES.rglob("*.yaml") if file != _CATALOGUE)
    return sorted(file.relative_to(RECIPES).with_suffix("").as_posix() for file in files)


def task_names() -> list[str]:
    return [name for name, form in _forms().items() if name == form.task]


def preset_names() -> list[str]:
    return [name for name in _file_names() if name.startswith("common/") or name in ("adapt", "finetune")]


def recipe_names() -> list[str]:
    """The main methods on every task, and the comparison methods on digits. Any other METHOD/TASK works too."""
    made = (f"{method}/{name}" for name, form in _forms().items() for method in form.by_method if "(" not in method)
    return sorted({*made, *(name for name in _file_names() if not name.startswith("common/"))})


def task_settings(task: str) -> dict[str, Any]:
    """They also undo what another task has set."""
    if task not in task_names():
        raise InputError(
            f"task: there is no {task[:100]!r}.{nearest(task, task_names())} `conceptshift recipes --tasks` lists them."
        )
    data = Data().model_dump(include=_SET_BY_A_TASK) | _forms()[task].data
    return {f"data.{key}": value for key, value in data.items()}


def made_recipe(method: str | None, form_name: str) -> dict[str, Any] | None:
    """What the file METHOD/TASK.yaml would hold. A method of None takes the preset of those that have none."""
    if (form := _forms().get(form_name)) is None or (method and method not in method_files()):
        return None
    entries = {name.strip("()"): entry for name, entry in form.by_method.items()}
    if (entry := entries.get(method or OTHERS, entries.get(OTHERS))) is None:
        return None
    recipe: dict[str, Any] = {"extends": entry} if isinstance(entry, str) else dict(entry)
    presets = recipe["extends"] if isinstance(recipe["extends"], list) else [recipe["extends"]]
    recipe["extends"] = [f"common/{name}" if name != "adapt" else name for name in presets]
    if "init" in recipe:
        recipe["init"] = recipe["init"].format(task=form.task)
    return recipe | {"data": form.data | recipe.get("data", {})} | ({"method": method} if method else {})
