"""Writes `conceptshift train --help` from the settings' own definitions."""

import inspect
import sys
import textwrap
import typing
from collections.abc import Iterable

from pydantic import create_model

from data_shards import View
from trainer import config
from trainer.methods import is_users_method, method_class, method_files, settings_class
from trainer.recipes.checking import nested_section

_USAGE = """\
usage: conceptshift train [--config RECIPE_OR_FILE] [--task TASK] [--key.sub VALUE ...]
       accelerate launch trainer/main.py [the same]

With no arguments it trains the demo. Flags override the recipe; `conceptshift recipes` lists the shipped ones.
Write null for no value and '[a, b]' for a list. The values shown hold where the recipe is silent.
"""


def settings_help(methods: Iterable[str] = ()) -> str:
    """With the settings of these methods, or else of all the shipped ones."""
    parts = [_USAGE, *_describe(config.Config, "")]
    for name, field in config.Config.model_fields.items():
        if section := nested_section(field.annotation):
            parts += ["", f"{name}:", *_describe(section, f"{name}.")]
    parts += ["", "each view:", *_describe(config.ViewSection, "views.VIEW.", _view_texts())]
    for name in list(methods) or method_files():
        section = settings_class(name)
        parts += ["", f"method {name}: {_summary(name)}", *_describe(section, f"{config.section_name(name)}.")]
    return "\n".join(parts)


def _summary(method: str) -> str:
    described = method_class(method) if is_users_method(method) else settings_class(method)
    text = vars(described).get("__doc__") or sys.modules[described.__module__].__doc__ or ""
    return inspect.cleandoc(text).partition("\n")[0]


def _view_texts() -> dict[str, str]:
    """pydantic reads a dataclass's texts when a model holds it."""
    schema = create_model("Holder", __base__=config.Section, view=(View, ...)).model_json_schema()
    return {name: field["description"] for name, field in schema["$defs"]["View"]["properties"].items()}


def _describe(section: type[config.Section], prefix: str, texts: dict[str, str] | None = None) -> list[str]:
    lines = []
    for name, field in section.model_fields.items():
        is_group = nested_section(field.annotation) is not None
        if section is config.Config and (is_group or name == "options"):
            continue
        value = field.get_default(call_default_factory=True)
        default = "VALUE" if field.is_required() else "null" if value is None else str(value).lower()
        flag = f"  --{prefix}{name}" + (".*" if is_group else f" {default}")
        text = " ".join((texts[name] if texts else field.description or "").split())
        if typing.get_origin(field.annotation) is typing.Literal:
            text += f" One of: {', '.join(map(str, typing.get_args(field.annotation)))}."
        lines.append(textwrap.fill(text, 120, initial_indent=f"{flag:<43} ", subsequent_indent=" " * 44) or flag)
    return lines
