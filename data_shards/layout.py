"""What the user says about a table's columns and values, where the readers cannot tell by themselves."""

import csv
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace

from data_shards.names import BLANKS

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
    odd_classes: tuple[str, ...] = ()
    """Cells such as NA and -1 that are known to be classes here. `knowing` sets them."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if name != "image_column":
                names = _split(value) if isinstance(value, str) else tuple(map(str, value))
                object.__setattr__(self, name, () if name in COLUMN_SETTINGS and names == ("none",) else names)

    @staticmethod
    def of(settings: object) -> "Layout":
        """From parsed flags, or anything else that has attributes of the same names."""
        return Layout(
            **{field.name: getattr(settings, field.name) for field in fields(Layout) if field.default is None}
        )

    def given(self) -> dict[str, Sequence[str]]:
        return {name: value for name, value in vars(self).items() if value is not None and name != "odd_classes"}

    @property
    def key(self) -> str:
        """For the cache. Empty if nothing is set."""
        return f"{self.given() or ''}{self.odd_classes or ''}"

    def knowing(self, class_names: Iterable[str]) -> "Layout":
        """A layout under which none of these classes is taken for an unknown label."""
        odd = {name.casefold() for name in class_names} & {*BLANKS, "-1"} - {""}
        return replace(self, odd_classes=tuple(sorted({*self.odd_classes, *odd})))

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
