"""Turns settings, as text or as values, into a checked `Config`, and names each mistake."""

import difflib
import os
import reprlib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from trainer.config import Config, Section, section_name
from trainer.errors import InputError, nearest
from trainer.methods import is_users_method, method_files, settings_class, shipped_base
from trainer.recipes.text import MAX_DEPTH

_S = TypeVar("_S", bound=Section)


def build_config(values: Mapping[str, Any], stored: bool = False) -> Config:
    """Check settings given as nested mappings, dotted keys or both.

    With `stored` they are a run's, so a user's method that they name is not imported, and its settings not checked.
    """
    tree = _nest(flatten(values))
    method = str(tree.get("method", Config.model_fields["method"].default))
    if "options" in tree:
        raise unknown_key("options")
    if stored and is_users_method(method):
        options = tree.pop(section_name(method), None) or {}
    else:
        options = _take_options(tree, method)
    config = _validate(Config, tree | {"options": options}, "", None if stored else method)
    config.run_dir = str(expand_home(config.run_dir))
    _check_together(config)
    return config


def own_sections(method: str) -> list[str]:
    """The groups whose settings a method takes, the weakest first."""
    if not is_users_method(method):
        return [method]
    if (own := section_name(method)) in Config.model_fields:
        raise InputError(f"method: the settings of {method} would stand under `{own}`, which is taken. Rename it.")
    module = method.partition(":")[0].rpartition(".")[2]  # as a shipped method's stand under its file's name
    others = [shipped_base(method), None if module in Config.model_fields or module in method_files() else module]
    return [*(name for name in others if name and name != own), own]


def _take_options(tree: dict[str, Any], method: str) -> dict[str, Any]:
    """Other methods' groups are checked too, then dropped, so that one recipe can serve several methods."""
    names = own_sections(method)
    options: dict[str, Any] = {}
    for name in names:
        if not isinstance(group := tree.pop(name, None) or {}, dict):
            raise _is_a_group(name)
        options |= flatten(group)
    for name in method_files().keys() & tree.keys():
        _validate(settings_class(name), tree.pop(name) or {}, name, method)
    return _validate(settings_class(method), _nest(options), names[-1], method).model_dump(mode="json")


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
        node[leaf] = {} if value == {} or (value == "{}" and _is_a_groups_name(key)) else value
    return tree


def _is_a_groups_name(key: str) -> bool:
    return any(name.startswith(f"{key}.") for name in all_fields())


def expand_home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for a name such as `~old`)


def all_fields(method: str | None = None) -> dict[str, Any]:
    """Each setting's type, by its dotted key: the run's, the shipped methods' and this method's."""
    fields = dict(_fields(Config))
    for name in [*method_files(), *filter(None, [method])]:
        fields.update(_fields(settings_class(name), f"{section_name(name)}."))
    return fields


def _is_a_group(key: str) -> InputError:
    return InputError(f"{key} is a group of settings. Set one of them, as in --{key}.NAME VALUE.")


def unknown_key(key: str, method: str | None = None) -> InputError:
    known = [*all_fields(method), "config", "task"]
    # A right name in the wrong group, such as `lr` for `optim.lr`, is the likeliest slip.
    moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    # A shared group alone would make any two of its settings look alike.
    alike = [name for name in known if difflib.get_close_matches(key.rpartition(".")[2], [name.rpartition(".")[2]])]
    hint = f" Did you mean {moved[0]}?" if len(moved) == 1 else nearest(key, alike if "." in key else known)
    return InputError(f"There is no setting {key[:100]}.{hint or (f' Did you mean {moved[0]}?' if moved else '')}")


def _validate(section: type[_S], values: Any, name: str, method: str | None) -> _S:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        path = [name, *map(str, fault["loc"])] if name else list(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            raise unknown_key(next(iter(flatten({".".join(path): fault["input"]}))), method) from None
        # Union members add their own names to the location; keep the part that is a setting.
        prefixes = (".".join(path[:end]) for end in range(1, len(path) + 1))
        key = next((prefix for prefix in prefixes if prefix in all_fields(method)), ".".join(path))
        if fault["type"] == "model_type":
            raise _is_a_group(key) from None
        got = "" if isinstance(fault["input"], dict) else f" (got {reprlib.repr(fault['input'])})"
        hint = " As a flag, a list is written '[a, b]'." if fault["type"] in ("list_type", "tuple_type") else ""
        raise InputError(f"{key}: {fault['msg'].removeprefix('Value error, ')}{got}.{hint}") from None


def _check_together(config: Config) -> None:
    data = config.data
    if not data.source:
        if not (config.init and data.target and config.method == "adapt"):
            hint = " Only adapt goes on from --init without them, given --data.target." * bool(config.init)
            raise InputError(f"data.source is not set. Give the labelled images with --data.source.{hint}")
        if data.concept_words or data.source_validation or data.source_skew > 1:
            raise InputError("data.concept_words, data.source_validation and data.source_skew need data.source.")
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
