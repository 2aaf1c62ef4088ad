"""Writes `conceptshift train --help` from the settings' own definitions."""

import ast
import inspect
import itertools
import textwrap
import typing
from pathlib import Path

from data_shards import View
from trainer import config
from trainer.methods import method_files, settings_class
from trainer.recipes import nested_section

_USAGE = """\
usage: conceptshift train [--config FILE_OR_RECIPE] [--key.sub VALUE ...]
       accelerate launch trainer/main.py [the same]

With no arguments it trains the demo. Flags override the recipe; `conceptshift recipes` lists the shipped ones.
Write null for no value and '[a, b]' for a list. The values shown hold where the recipe is silent.
"""


def settings_help() -> str:
    file = Path(inspect.getfile(config))
    parts = [_USAGE, *_describe(config.Config, _field_texts(file, "Config"), "")]
    for name, field in config.Config.model_fields.items():
        if section := nested_section(field.annotation):
            parts += ["", f"{name}:", *_describe(section, _field_texts(file, section.__name__), f"{name}.")]
    view_texts = _field_texts(Path(inspect.getfile(View)), "View")
    parts += ["", "each view:", *_describe(config.ViewSection, view_texts, "views.VIEW.")]
    for name, method_file in method_files().items():
        summary = (ast.get_docstring(ast.parse(method_file.read_bytes())) or "").partition("\n")[0]
        texts = _field_texts(method_file, "Settings")
        parts += ["", f"method {name}: {summary}", *_describe(settings_class(name), texts, f"{name}.")]
    return "\n".join(parts)


def _field_texts(file: Path, class_name: str) -> dict[str, str]:
    """The string that stands under each field of a class."""
    classes = (node for node in ast.parse(file.read_bytes()).body if isinstance(node, ast.ClassDef))
    body = next((node.body for node in classes if node.name == class_name), [])
    return {
        ast.unparse(field.target): " ".join(str(text.value.value).split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr) and isinstance(text.value, ast.Constant)
    }


def _describe(section: type[config.Section], texts: dict[str, str], prefix: str) -> list[str]:
    lines = []
    for name, field in section.model_fields.items():
        if name not in texts:
            continue
        value = field.get_default(call_default_factory=True)
        default = "null" if value is None else str(value).lower()
        flag = f"  --{prefix}{name}" + (".*" if nested_section(field.annotation) else f" {default}")
        text = texts[name]
        if typing.get_origin(field.annotation) is typing.Literal:
            text += f" One of: {', '.join(typing.get_args(field.annotation))}."
        lines.append(textwrap.fill(text, 120, initial_indent=f"{flag:<43} ", subsequent_indent=" " * 44))
    return lines
