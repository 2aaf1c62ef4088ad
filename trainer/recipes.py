"""Turns a recipe and command-line flags into checked settings."""

import logging
import os
import reprlib
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer.config import Config, Section
from trainer.errors import InputError, nearest
from trainer.methods import method_files, settings_class
from trainer.recipe_text import MAX_DEPTH, RecipeReader

_S = TypeVar("_S", bound=Section)
_Layer = tuple[Path | None, dict[str, Any]]
"""A recipe's file, or None for the flags, and its settings by dotted key."""
_PACKAGE = Path(__file__).parent
_log = logging.getLogger(__name__)


def shipped_folder(installed_name: str, checkout_name: str) -> Path:
    """A folder that a wheel holds inside the package and a checkout holds beside it."""
    installed = _PACKAGE / installed_name
    return installed if installed.is_dir() else _PACKAGE.parent / checkout_name


RECIPES = shipped_folder("recipe_files", "configs")
DEMO = RECIPES / "demo.yaml"


def recipe_names() -> list[str]:
    names = (file.relative_to(RECIPES).with_suffix("").as_posix() for file in RECIPES.rglob("*.yaml"))
    return sorted(name for name in names if not name.startswith("common/"))


def load_config(arguments: Sequence[str]) -> Config:
    """Settings from `--config FILE` and `--key.sub VALUE` flags. Without data of the user's, the demo."""
    flags = _parse_flags(arguments)
    if "config" in flags:
        file = _find_recipe(flags.pop("config"), Path())
        name = file.relative_to(RECIPES).with_suffix("").as_posix() if file.is_relative_to(RECIPES) else file.stem
    elif "data.source" in flags:
        name = flags.get("method", "")
        file = RECIPES / _own_data_recipe(name, "init" in flags)
    else:
        _check_demo_is_meant(flags)
        file, name = DEMO, "demo"
    given = {key: _flag_value(key, text) for key, text in flags.items()}
    demo = _demo_for({"run_dir": f"runs/{name}"} | _in_turn(_read_recipe(file, None, RecipeReader())) | given)
    recipes = _read_recipe(file, demo, RecipeReader())
    values = _in_turn([*recipes, (None, given)])
    values.setdefault("run_dir", f"runs/{name or values['method']}")
    config = build_config(values)
    _warn_of_other_methods([*recipes, (None, given)], config.method)
    _warn_of_a_stale_test_set(_in_turn(recipes), given)
    return config


def _check_demo_is_meant(flags: Mapping[str, str]) -> None:
    for key in ("data.target", "data.test", "data.labelled", "data.validation"):
        if flags.get(key, "null") != "null" and not flags[key].startswith("demo:"):
            raise InputError(
                f"--{key} is given and --data.source is not, so this would learn from the demo's digits. "
                "Give the labelled images with --data.source, or add --config demo if you mean those."
            )
    if flags.get("data.concepts", "null") != "null":
        _log.warning("--data.concepts is given and --data.source is not, so the table is for the demo's digits.")


def _warn_of_other_methods(layers: Sequence[_Layer], method: str) -> None:
    """Not an error, since one command or recipe may serve several methods."""
    others = method_files().keys() - {method}
    for file, values in layers:
        unused = [key for key in values if key.partition(".")[0] in others]
        if unused and not (file and file.is_relative_to(RECIPES)):
            names = f"{', '.join(unused)} in {file}" if file else ", ".join(f"--{key}" for key in unused)
            meant = unused[0].partition(".")[0]
            _log.warning("The method is %s, which ignores %s. For %s, add --method %s.", method, names, meant, meant)


def _warn_of_a_stale_test_set(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    before, now, test = recipe.get("data.target"), given.get("data.target"), recipe.get("data.test")
    if before and now and now != before and test and "data.test" not in given:
        _log.warning(
            "--data.target is %s, but the accuracy will be that of the recipe's data.test, %s. "
            "Give --data.test too, or --data.test null.",
            now,
            test,
        )


def _own_data_recipe(method: str, has_init: bool) -> str:
    if method == "unified":
        return "finetune.yaml" if has_init else "common/own_data_unified.yaml"
    return "adapt.yaml" if method == "adapt" else "common/own_data.yaml"


def build_config(values: Mapping[str, Any]) -> Config:
    """Check settings given as nested mappings, dotted keys or both."""
    tree = _nest(flatten(values))
    if "options" in tree:
        raise _unknown_key("options")
    method = str(tree.get("method", Config.model_fields["method"].default))
    # Sections of other methods are checked too, then dropped, so that one recipe can serve several methods.
    sections: dict[str, Any] = {method: {}}
    sections |= {name: tree.pop(name) for name in method_files() if name in tree}
    sections = {name: {} if part is None else part for name, part in sections.items()}
    options = {name: _validate(settings_class(name), part, name) for name, part in sections.items()}
    config = _validate(Config, tree | {"options": options[method].model_dump(mode="json")})
    config.run_dir = str(_expand_home(config.run_dir))
    _check_together(config)
    return config


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def nested_section(annotation: Any) -> type[Section] | None:
    kinds = (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        if inner := nested_section(field.annotation):
            yield from _fields(inner, f"{prefix}{name}.")
        elif name != "options":
            yield prefix + name, field.annotation


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *parents, leaf = key.split(".")
        if len(parents) >= MAX_DEPTH:
            raise InputError(f"There is no setting {reprlib.repr(key)}: none is nested that deep.")
        if value is None and key in method_files() and tree.get(key):
            raise InputError(f"{key} is empty, which would undo the recipe's. Remove it, or write `{key}: {{}}`.")
        node = tree
        for parent in parents:
            if node.get(parent) is None:
                node[parent] = {}
            node = node[parent]
            if not isinstance(node, dict):
                raise InputError(f"{key}: {parent} is given both as one value and as a group of settings.")
        node[leaf] = {} if value == {} else value
    return tree


def _parse_flags(arguments: Sequence[str]) -> dict[str, str]:
    flags = {}
    words = list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise InputError(f"{word!r} is not a flag. Write --config RECIPE or --key VALUE; --help lists the keys.")
        key, has_value, value = word[2:].partition("=")
        key = key.replace("-", "_")
        if not has_value:
            if words and not words[0].startswith("--"):
                value = words.pop(0)
            elif _all_fields().get(key) is bool:
                value = "true"
            elif key in _all_fields() or key == "config":
                raise InputError(f"--{key} needs a value.")
            else:
                raise _unknown_key(key)
        if flags.get(key, value) != value:
            _log.warning("--%s is given twice: %s replaces %s.", key, value, flags[key])
        flags[key] = value
    return flags


def _flag_value(key: str, text: str) -> Any:
    """Scalars stay text for the settings' own types to convert, so that a folder named `1e3` or `no` survives."""
    if text == "null":
        return None
    if text.startswith("[") and text.endswith("]"):
        return RecipeReader().flag_list(key, text)
    return text


def _expand_home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name such as `~old`)


def _find_recipe(name: str, beside: Path) -> Path:
    shipped = name.removeprefix("configs/").removesuffix(".yaml")
    for file in (beside / _expand_home(name), RECIPES / f"{shipped}.yaml"):
        if os.path.isfile(file):  # noqa: PTH113 (pathlib's raises for a name that is too long)
            return file.resolve() if file.resolve().is_relative_to(RECIPES) else file
    raise InputError(
        f"{name[:300]} is neither a file nor a shipped recipe.{nearest(shipped, recipe_names())} "
        "`conceptshift recipes` lists them."
    )


def _demo_for(choices: Mapping[str, Any]) -> Path:
    """The demo's views and network suit `unified` alone, so other methods have their own form of it."""
    method = choices.get("method")
    if method is None:
        begun = _expand_home(str(choices["run_dir"])) / "config.yaml"
        resumes = begun.is_file() and b"\nmethod: concept_uda\n" in begun.read_bytes()
        method = "concept_uda" if resumes or any(key.startswith("concept_uda.") for key in choices) else "unified"
    return DEMO if method == "unified" else RECIPES / "concept_uda" / "demo.yaml"


def _read_recipe(file: Path, demo: Path | None, reader: RecipeReader, children: tuple[Path, ...] = ()) -> list[_Layer]:
    """The recipes that a recipe `extends`, and then itself. `demo` is read in the demo's place."""
    if file == DEMO:
        if demo is None:
            return []
        file = demo
    if file.resolve() in children:
        raise InputError(f"{file} extends itself. Remove the loop from its `extends` lines.")
    values = reader.settings(file)
    if _is_in_its_run(file):  # the run may have been copied or moved since the file was written
        named, values["run_dir"] = values.get("run_dir"), str(file.parent)
        if demo and Path(str(named)).resolve() != file.parent.resolve():
            _log.info("%s lies in a run folder, which takes the place of its run_dir, %s.", file, named)
    parents = values.pop("extends", [])
    layers = []
    for parent in parents if isinstance(parents, list) else [parents]:
        layers += _read_recipe(_find_recipe(str(parent), file.parent), demo, reader, (*children, file.resolve()))
    return [*layers, (file, values)]


def _is_in_its_run(file: Path) -> bool:
    marks = (".lock", "checkpoints/step-*/state.json", "model/model.json")
    return file.name == "config.yaml" and any(any(file.parent.glob(mark)) for mark in marks)


def _in_turn(layers: Sequence[_Layer]) -> dict[str, Any]:
    """Keys stand in the order in which they were last set, so that a later `views.target: null` wins, and no other."""
    merged: dict[str, Any] = {}
    for _, values in layers:
        merged = {key: value for key, value in merged.items() if key not in values} | values
    return merged


def _all_fields() -> dict[str, Any]:
    fields = dict(_fields(Config))
    for name in method_files():
        fields.update(_fields(settings_class(name), f"{name}."))
    return fields


def _unknown_key(key: str) -> InputError:
    known = [*_all_fields(), "config"]
    # A right name in the wrong group, such as `lr` for `optim.lr`, is the likeliest slip.
    moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {moved[0]}?" if len(moved) == 1 else nearest(key, known)
    return InputError(f"There is no setting {key[:100]}.{hint or (f' Did you mean {moved[0]}?' if moved else '')}")


def _validate(section: type[_S], values: Any, name: str = "") -> _S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        path = [name, *map(str, fault["loc"])] if name else list(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise _unknown_key(next(iter(flatten({".".join(path): fault["input"]})))) from None
        # Union members add their own names to the location; keep the part that is a setting.
        prefixes = (".".join(path[:end]) for end in range(1, len(path) + 1))
        key = next((prefix for prefix in prefixes if prefix in _all_fields()), ".".join(path))
        if fault["type"] == "model_type":
            raise InputError(f"{key} is a group of settings. Set one of them, as in --{key}.NAME VALUE.") from None
        got = "" if isinstance(fault["input"], dict) else f" (got {reprlib.repr(fault['input'])})"
        raise InputError(f"{key}: {fault['msg'].removeprefix('Value error, ')}{got}.") from None


def _check_together(config: Config) -> None:
    data = config.data
    if not data.source:
        raise InputError("data.source is not set. Give the labelled images with --data.source.")
    if not data.target and (data.development or (data.shots and not data.labelled)):
        raise InputError("data.shots and data.development draw from data.target, which is not set.")
    if config.select == "validation" and not (data.validation or (data.shots and data.validation_shots)):
        raise InputError("select: validation needs data.shots or data.validation. Set one, or use --select last.")
    if config.select == "source_validation" and not data.source_validation:
        raise InputError("select: source_validation needs held-out images. Add --data.source_validation 0.1.")
    if config.select == "information" and not data.target:
        raise InputError("select: information scores unlabelled target images, and data.target is not set.")
    if config.patience and config.select == "last":
        raise InputError("patience needs a score to watch. Set select, or use --patience 0.")
