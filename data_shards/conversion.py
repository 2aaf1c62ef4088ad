"""How images of more than 8 bits, or of several bands, become the 8-bit colours that a model sees."""

import enum
import hashlib
import json
import math
from dataclasses import dataclass

from data_shards.errors import DataError

Levels = tuple[float, float]
"""The values that become black and white."""

BANDS_FLAG = "--bands (data.bands in training)"
LEVELS_FLAG = "--levels (data.levels in training)"


class Trait(enum.IntFlag):
    """What a conversion met in an image. Shards store these numbers."""

    DEEP = 1
    BANDED = 2
    """A TIFF or DICOM of several bands or pages, among which `bands` chooses."""
    RECOLOURED = 4
    """The colours are not those that a plain decoder gives: a profile was applied, or bands were rearranged."""
    BAND_LEFT_OUT = 8
    FLATTENED = 16
    """The scale left one tone of an image that had several."""


@dataclass(frozen=True)
class Conversion:
    """Ordinary 8-bit pictures pass unchanged."""

    bands: tuple[int, ...] | None = None
    """The bands or pages, from 1, that become grey, or red, green and blue."""
    levels: Levels | None = None
    """Without them, a set that is being opened is measured as a whole, and any other image by itself."""

    def __post_init__(self) -> None:
        if self.bands is not None:
            object.__setattr__(self, "bands", tuple(self.bands))
            if not 1 <= len(self.bands) <= 3 or min(self.bands) < 1:
                raise DataError(f"{BANDS_FLAG} takes one to three numbers, counted from 1, such as 4,3,2.")
        if self.levels is not None:
            object.__setattr__(self, "levels", tuple(map(float, self.levels)))
            if len(self.levels) != 2 or not -math.inf < self.levels[0] < self.levels[1] < math.inf:
                raise DataError(f"{LEVELS_FLAG} takes the value of black and then a higher one for white.")

    def in_words(self) -> str:
        """For a program that feeds an exported model."""
        words = "Turn the image upright and convert it to sRGB."
        if self.bands:
            words += f" Of several bands or pages, take {', '.join(map(str, self.bands))}, counted from 1."
        if self.levels:
            words += f" In an image deeper than 8 bits, map {in_figures(self.levels)} onto black to white, and clip."
        return words

    def mark(self, traits: int) -> int:
        """Flips bits of an image's content id, so that stored features of other pixels never serve."""
        is_scaled = traits & Trait.DEEP and self.levels not in ((0, 1), (0, 65535))
        facts = [
            (self.levels or "its own") if is_scaled else None,
            self.bands if traits & Trait.BANDED else None,
            bool(traits & Trait.RECOLOURED),
        ]
        return int.from_bytes(hashlib.sha256(json.dumps(facts).encode()).digest()[:8], "little") if any(facts) else 0


USUAL = Conversion()


def in_figures(levels: Levels) -> str:
    return f"{levels[0]:.7g} to {levels[1]:.7g}"
