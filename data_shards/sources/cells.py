"""What one cell means: a number, or that a concept is present, absent or unknown."""

import math
import re
from functools import lru_cache

from data_shards.errors import DataError
from data_shards.layout import AUTOMATIC, Layout, flag
from data_shards.names import BLANKS, tidy

PRESENT, ABSENT, UNKNOWN, INVALID = 1, 0, -1, -2
_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "t", "present"), PRESENT),
    **dict.fromkeys(("no", "n", "false", "f", "absent"), ABSENT),
    **dict.fromkeys((*BLANKS, "unknown"), UNKNOWN),
}
_WHOLE_NUMBER = re.compile(r"\+?(-?[0-9]{1,18})(?:[.,]0+)?(?:[eE]\+00)?")


@lru_cache(maxsize=4096)
def whole_number(cell: str) -> int | None:
    """The integer in a cell, also when a spreadsheet wrote it as 3.0 or 3,0."""
    return int(match[1]) if (match := _WHOLE_NUMBER.fullmatch(cell)) else None


def number(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return None if math.isnan(value) else value


def _key(cell: str) -> str | float:
    return cell.casefold() if (value := number(cell)) is None else value


class Coding:
    """The usual concept values, with the user's own over them."""

    def __init__(self, layout: Layout = AUTOMATIC) -> None:
        self.odd_classes = layout.odd_classes
        given: dict[str | float, int] = {}
        for setting, meaning in (("present_values", PRESENT), ("absent_values", ABSENT), ("unknown_values", UNKNOWN)):
            for cell in layout.names(setting):
                if given.setdefault(_key(tidy(cell)), meaning) != meaning:
                    raise DataError(f"{flag(setting)}: {cell!r} was given another meaning too. Keep one.")
        # Where 2 is present or -1 is absent, nobody can tell what 1 or 0 means.
        renumbered = {meaning for key, meaning in given.items() if isinstance(key, float)}
        self._meanings: dict[str | float, int] = {float(usual): usual for usual in {PRESENT, ABSENT} - renumbered}
        self._meanings.update(_WORDS.items())
        self._meanings.update(given)
        self.meaning = lru_cache(maxsize=4096)(self._meaning)

    def _meaning(self, cell: str) -> int:
        return self._meanings.get(_key(cell), INVALID)


USUAL_CODING = Coding()


def concept_value(cell: str) -> int | None:
    """1 for present, 0 for absent, -1 for unknown, and None for anything else."""
    return None if (meaning := USUAL_CODING.meaning(cell)) == INVALID else meaning


def is_prose(cell: str) -> bool:
    """Whether a cell is neither a concept value nor an attempt at one, such as 0.5 or a tick."""
    return len(cell) > 1 and concept_value(cell) is None and number(cell) is None
