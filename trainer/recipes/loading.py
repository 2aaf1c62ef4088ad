"""Lays a recipe, a task and the user's own settings over each other."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainer.config import Config, Data, section_name
from trainer.errors import InputError, nearest
from trainer.methods import is_users_method, method_files, not_imported, settings_class, shipped_base
from trainer.recipes.catalogue import (
    OTHERS,
    RECIPES,
    made_recipe,
    preset_names,
    recipe_names,
    shipped_folder,
    task_settings,
)
from trainer.recipes.checking import build_config, expand_home, flatten, nested_section, own_sections
from trainer.recipes.flags import read_flags
from trainer.recipes.text import RecipeReader

__all__ = ["build_config", "flatten", "load_config", "nested_section", "recipe_names", "resolve", "shipped_folder"]

DEMO = RECIPES / "demo.yaml"
RUN_HEADER = "# The resolved settings of a conceptshift run.\n"
_HEADER_BYTES = RUN_HEADER.encode()
_LARGEST_SMALL_SIDE = 32
"""A foundation backbone makes little of such images, and a small network learns them in minutes."""
_BUILT_IN_BACKBONES = ("small", "compact", "lenet")
_Layer = tuple[Path | None, dict[str, Any]]
"""A recipe's file, or None for the flags, and its settings by dotted key."""
_log = logging.getLogger(__name__)


def load_config(arguments: Sequence[str]) -> Config:
    """Settings from `--config FILE` and `--key.sub VALUE` flags. Without data of the user's, the demo."""
    return resolve(read_flags(arguments))


def resolve(settings: Mapping[str, Any]) -> Config:
    """The same, from values by dotted key."""
    given = dict(settings)
    recipe, task = given.pop("config", None), given.pop("task", None)
    file, name = _starting_recipe(recipe, task, given)
    if recipe is not None and task is not None:
        given = task_settings(str(task)) | given
    without_demo = _read_recipe(file, None, RecipeReader())
    if "method" not in given:
        _check_no_run_names_code(without_demo)
    demo = _demo_for({"run_dir": f"runs/{name}"} | _in_turn(without_demo) | given)
    recipes = _read_recipe(file, demo, RecipeReader())
    layers = [*recipes, (None, given)]
    sections = own_sections(str(_in_turn(layers).get("method", "")))
    values = _in_turn([(file, _under_one_name(values, sections)) for file, values in layers])
    if values.get("init") and not values.get("data.source"):  # `init` is likely to lie in the usual place
        name = f"{name}-{Path(str(values.get('data.target'))).name}"
    values.setdefault("run_dir", f"runs/{name or section_name(values['method'])}")
    config = build_config(values | _without_stale_data(_in_turn(recipes), given))
    _warn_of_other_methods(layers, config.method)
    return config


def _starting_recipe(recipe: Any, task: Any, given: Mapping[str, Any]) -> tuple[Path, str]:
    """Its file, which a recipe of the catalogue only seems to have, and the run folder's default name."""
    method = str(given.get("method") or "")
    if recipe is not None:
        file = _find_recipe(str(recipe), Path())
        name = _shipped_name(file) or file.stem
        return file, name if task is None else f"{name}/{task}"
    if task is not None:
        method = method or "unified"
        preset_owner = shipped_base(method) or OTHERS
        if not _exists(file := RECIPES / preset_owner / f"{task}.yaml"):
            settings_class(method), task_settings(str(task))  # these name a misspelt method or task
            raise InputError(f"task: {method} has no preset for {task}. Choose one with --config.")
        return file, f"{section_name(method)}/{task}"
    if "data.source" in given:
        method = method or _method_for_own_data(given)
        return RECIPES / _own_data_recipe(shipped_base(method), "init" in given), section_name(method)
    if "init" in given and method in ("", "adapt") and not str(given.get("data.target") or "demo:").startswith("demo:"):
        return RECIPES / "adapt.yaml", "adapt"
    _check_demo_is_meant(given)
    return DEMO, f"demo_{section_name(method)}" if is_users_method(method) else "demo"


def _check_demo_is_meant(given: Mapping[str, Any]) -> None:
    for key in ("data.target", "data.test", "data.labelled", "data.validation"):
        if given.get(key) is not None and not str(given[key]).startswith("demo:"):
            raise InputError(
                f"--{key} is given and --data.source is not, so this would learn from the demo's digits. "
                "Give the labelled images with --data.source, or add --config demo if you mean those."
            )
    if given.get("data.concepts") is not None:
        _log.warning("--data.concepts is given and --data.source is not, so the table is for the demo's digits.")


def _check_no_run_names_code(layers: Sequence[_Layer]) -> None:
    """A run may be a stranger's, so its config.yaml cannot ask for an import as the user's own recipe can."""
    for file, values in reversed(layers):  # a run's file is met before whatever it extends
        is_a_runs = file and file.is_file() and (_is_in_its_run(file) or file.read_bytes().startswith(_HEADER_BYTES))
        if file and is_a_runs and is_users_method(method := str(_in_turn(layers).get("method"))):
            raise not_imported(file, method)
        if "method" in values:
            return


def _warn_of_other_methods(layers: Sequence[_Layer], method: str) -> None:
    """Not an error, since one command or recipe may serve several methods."""
    others = method_files().keys() - set(own_sections(method))
    for file, values in layers:
        unused = [key for key in values if key.partition(".")[0] in others]
        if unused and not (file and file.is_relative_to(RECIPES)):
            names = f"{', '.join(unused)} in {file}" if file else ", ".join(f"--{key}" for key in unused)
            meant = unused[0].partition(".")[0]
            _log.warning("The method is %s, which ignores %s. For %s, add --method %s.", method, names, meant, meant)


def _without_stale_data(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's test set belongs to its target, and must not be scored in the name of another."""
    source, target = recipe.get("data.source"), recipe.get("data.target")
    if source and given.get("data.source", source) != source and target and "data.target" not in given:
        _log.warning("--data.source is given, but the target is still the recipe's, %s.", target)
    if (
        target
        and given.get("data.target") not in (None, target)
        and recipe.get("data.test")
        and "data.test" not in given
    ):
        _log.warning("The recipe's data.test, %s, is left out, since the target is another.", recipe["data.test"])
        return {"data.test": None}
    return {}


def _method_for_own_data(given: Mapping[str, Any]) -> str:
    """The one whose settings are given, or whose run has begun. Otherwise the one that suits the images."""
    begun = expand_home(str(given.get("run_dir"))) / "config.yaml"
    text = begun.read_bytes() if given.get("run_dir") and os.path.isfile(begun) else b""  # noqa: PTH113
    for method in ("concept_uda", "unified", "adapt"):
        if f"\nmethod: {method}\n".encode() in text or any(key.startswith(f"{method}.") for key in given):
            return method
    data = build_config({key: value for key, value in given.items() if key.startswith("data.")}).data
    side = _source_side(data) if data.image_size == "auto" else data.image_size
    is_small = side is not None and side <= _LARGEST_SMALL_SIDE
    return "unified" if is_small or given.get("backbone") in _BUILT_IN_BACKBONES else "adapt"


def _source_side(data: Data) -> float | None:
    """The median shorter side of the source's images, which are packed for this if they are not yet."""
    import numpy as np  # `--help` and most commands do without these

    from trainer.data.inputs import Inputs

    try:
        inputs = Inputs(data)
        return float(np.median(inputs.open("source", inputs.conversion).sizes.min(1)))
    except InputError:  # the run says so in its turn, after the checks of its settings
        return None


def _own_data_recipe(method: str | None, has_init: bool) -> str:
    if method == "unified":
        return "finetune.yaml" if has_init else "common/own_data_unified.yaml"
    return "adapt.yaml" if method == "adapt" else "common/own_data.yaml"


def _shipped_name(file: Path) -> str | None:
    return file.relative_to(RECIPES).as_posix().removesuffix(".yaml") if file.is_relative_to(RECIPES) else None


def _made(file: Path) -> dict[str, Any] | None:
    method, _, form = (_shipped_name(file) or "").partition("/")
    return made_recipe(None if method == OTHERS else method, form)


def _exists(file: Path) -> bool:
    return os.path.isfile(file) or _made(file) is not None  # noqa: PTH113 (pathlib's raises for a name that is too long)


def _find_recipe(name: str, beside: Path) -> Path:
    shipped = name.removeprefix("configs/").removesuffix(".yaml")
    for file in (beside / expand_home(name), RECIPES / f"{shipped}.yaml", RECIPES / "common" / f"{shipped}.yaml"):
        whole = Path(os.path.realpath(file))
        if _exists(file := whole if whole.is_relative_to(RECIPES) else file):
            return file
    raise InputError(
        f"{name[:300]} is neither a file nor a shipped recipe.{nearest(shipped, [*recipe_names(), *preset_names()])} "
        "`conceptshift recipes` lists them."
    )


def _demo_for(choices: Mapping[str, Any]) -> Path:
    """The demo's views and network suit `unified` alone, so other methods have their own form of it."""
    method = choices.get("method")
    if method is None:
        begun = expand_home(str(choices["run_dir"])) / "config.yaml"
        resumes = begun.is_file() and b"\nmethod: concept_uda\n" in begun.read_bytes()
        method = "concept_uda" if resumes or any(key.startswith("concept_uda.") for key in choices) else "unified"
    return DEMO if shipped_base(str(method)) == "unified" else RECIPES / "concept_uda" / "demo.yaml"


def _read_recipe(file: Path, demo: Path | None, reader: RecipeReader, children: tuple[Path, ...] = ()) -> list[_Layer]:
    """The recipes that a recipe `extends`, and then itself. `demo` is read in the demo's place."""
    if file == DEMO:
        if demo is None:
            return []
        file = demo
    if file.resolve() in children:
        raise InputError(f"{file} extends itself. Remove the loop from its `extends` lines.")
    values = reader.settings(file) if file.is_file() else flatten(_made(file) or {})
    if _is_in_its_run(file):  # the run may have been copied or moved since the file was written
        named, values["run_dir"] = values.get("run_dir"), str(file.parent)
        if demo and Path(str(named)).resolve() != file.parent.resolve():
            _log.info("%s lies in a run folder, which takes the place of its run_dir, %s.", file, named)
    if "extends" not in values and "task" in values and values.get("method") in tuple(method_files()):
        values["extends"] = f"{values['method']}/{values.pop('task')}"  # as the same two flags would
    parents = values.pop("extends", [])
    layers = []
    for parent in parents if isinstance(parents, list) else [parents]:
        layers += _read_recipe(_find_recipe(str(parent), file.parent), demo, reader, (*children, file.resolve()))
    task = values.pop("task", None)
    return [*layers, (file, values if task is None else task_settings(str(task)) | values)]


def _is_in_its_run(file: Path) -> bool:
    marks = (".lock", "checkpoints/step-*/state.json", "model/model.json")
    return file.name == "config.yaml" and any(any(file.parent.glob(mark)) for mark in marks)


def _under_one_name(values: Mapping[str, Any], sections: Sequence[str]) -> dict[str, Any]:
    """A user's method answers to several groups' names, and a later layer must win under any of them."""
    renamed = dict(values)
    for section in reversed(sections[:-1]):
        for key in [key for key in values if key.startswith(f"{section}.")]:
            own, value = sections[-1] + key.removeprefix(section), renamed.pop(key)
            # A shipped method's group may be there for that method, so it gives way without a word.
            if renamed.setdefault(own, value) != value and section not in method_files():
                raise InputError(f"{key} and {own} are one setting. Give it once.")
    return renamed


def _in_turn(layers: Sequence[_Layer]) -> dict[str, Any]:
    """Keys stand in the order in which they were last set, so that a later `views.target: null` wins, and no other."""
    merged: dict[str, Any] = {}
    for _, values in layers:
        merged = {key: value for key, value in merged.items() if key not in values} | values
    return merged
