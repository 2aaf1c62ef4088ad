"""What the user says about a table's columns and values, where the readers cannot tell by themselves."""

import csv
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields

COLUMN_SETTINGS = ("image_column", "label_column", "concept_columns", "ignore_columns")
EACH_VALUE = "::*"
"""After a concept column's name, it asks for one concept for each of the column's values."""


@dataclass(frozen=True)
class Layout:
    """None leaves a choice to the reader. Several names are a sequence, or one text with commas between them.

    A `*` in a column's name stands for any text. A list's fields are named by their numbers, from 1.
    """

    image_column: str | None = None
    label_column: Sequence[str] | None = None
    """One column of classes; several one-hot columns; or `none`."""
    concept_columns: Sequence[str] | None = None
    """The only columns that are concepts, or `none`."""
    ignore_columns: Sequence[str] | None = None
    present_values: Sequence[str] | None = None
    absent_values: Sequence[str] | None = None
    unknown_values: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name != "image_column":
                names = _split(value) if isinstance(value, str) else tuple(map(str, value))
                object.__setattr__(self, name, () if name in COLUMN_SETTINGS and names == ("none",) else names)

    @staticmethod
    def of(settings: object) -> "Layout":
        """From parsed flags, or anything else that has attributes of the same names."""
        return Layout(**{field.name: getattr(settings, field.name) for field in fields(Layout)})

    def given(self) -> dict[str, Sequence[str]]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def names(self, setting: str) -> Sequence[str]:
        """What a setting lists; nothing if it is not given."""
        value = getattr(self, setting)
        return [value] if isinstance(value, str) else value or ()


AUTOMATIC = Layout()


def _split(text: str) -> tuple[str, ...]:
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    names = [name.strip() for row in csv.reader(text.splitlines(), skipinitialspace=True) for name in row]
    return tuple(names or [""])


def flag(setting: str, *example: str) -> str:
    """How to write a setting, for a message."""
    names = ",".join(f'"{name}"' if "," in name else name for name in example)
    value = f" {shlex.quote(names) if names.isprintable() else 'NAME'}" if example else ""
    return f"--{setting.replace('_', '-')}{value} (data.{setting} in training)"
