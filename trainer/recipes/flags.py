"""Reads `--key.sub VALUE` flags. Which keys exist depends on the method that the same line names."""

import logging
from collections.abc import Sequence
from typing import Any

from trainer.errors import InputError
from trainer.recipes.checking import all_fields
from trainer.recipes.text import RecipeReader

_log = logging.getLogger(__name__)


def read_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """By dotted key: text, a list of texts or None."""
    flags: dict[str, str] = {}
    bare, words = [], list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise InputError(f"{word!r} is not a flag. Write --config RECIPE or --key VALUE; --help lists the keys.")
        key, has_value, value = word[2:].partition("=")
        key = key.replace("-", "_")
        if not has_value and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not has_value:
            bare.append(key)
            value = "true"
        if flags.get(key, value) != value:
            _log.warning("--%s is given twice: %s replaces %s.", key, value, flags[key])
        flags[key] = value
    for key in bare:  # a key that is not known here is named later, unless it is of a method that a recipe names
        fields = all_fields(None if "method" in bare else flags.get("method")) | {"config": str, "task": str}
        if fields.get(key, bool) is not bool:
            raise InputError(f"--{key} needs a value.")
    return {key: flag_value(key, text) for key, text in flags.items()}


def flag_value(key: str, text: str) -> Any:
    """Scalars stay text for the settings' own types to convert, so that a folder named `1e3` or `no` survives."""
    if text == "null":
        return None
    if text.startswith("[") and text.endswith("]"):
        return RecipeReader().flag_list(key, text)
    return text
