"""Finds the images that only go with another one, such as its mask, and are no samples."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log, some_of
from data_shards.image_files import load_image

_PAIRS_PROBED = 7
_FAMILIES_PROBED = 12
_FEW_TONES = 32
_PROBE_SIDE = 128
_GAP = re.compile(r"[\s_.-]")
# Images of different classes often share a name, so between folders only such a word makes a pair worth a look.
_HINT = re.compile(r"mask|seg|label|annot|truth|trimap|(?<![a-z])gt")
_PHOTO_WORD = re.compile(r"image|img|photo|rgb|sat")
_TWO_TONES, _FEW_GREYS, _FEW_COLOURS, _GREY, _COLOUR = range(5)

Pairs = list[tuple[str, str]]
"""Each possible companion, and the image that it would go with."""


def without_companions(folder: Path, names: list[str]) -> list[str]:
    """Names suggest the pairs, and the pixels decide: a companion is plainer than its image. A variant is not."""
    found: set[str] = set()
    for families, richest in ((_by_suffix(names), _GREY), (_by_hint(names), _FEW_COLOURS)):
        for pairs in sorted(families.values(), key=len, reverse=True)[:_FAMILIES_PROBED]:
            probes = pairs[:: -(-len(pairs) // _PAIRS_PROBED)]
            richest = richest if len(pairs) > 1 else _FEW_COLOURS  # one pair of names may be chance
            if 2 * sum(_is_plainer(folder / one, folder / other, richest) for one, other in probes) > len(probes):
                found.update(companion for companion, _ in pairs)
    if not found:
        return names
    log.warning(
        "%s: %d images are masks or the like of other images, and are left out: %s. A list or table can name them.",
        *(folder, len(found), some_of(sorted(found), 3)),
    )
    return [name for name in names if name not in found]


def _by_suffix(names: Sequence[str]) -> dict[str, Pairs]:
    """`a_mask.png` or `a.png` beside `a.jpg`, by what they add to its name."""
    by_stem = {name.rpartition(".")[0]: name for name in reversed(names)}
    families: dict[str, Pairs] = defaultdict(list)
    for name in names:
        stem, _, ending = name.rpartition(".")
        if stem and (twin := by_stem[stem]) != name:
            families[f".{ending}"].append((name, twin))
            families[f".{twin.rpartition('.')[2]}"].append((twin, name))
        for gap in _GAP.finditer(stem, stem.rfind("/") + 2):
            if (base := by_stem.get(stem[: gap.start()])) and (word := re.sub(r"[\W\d_]", "", stem[gap.end() :])):
                families[word.casefold()].append((name, base))
    return families


def _by_hint(names: Sequence[str]) -> dict[str, Pairs]:
    """`masks/a.png` or `mask_a.png` for `images/a.jpg`, by the word that says so."""

    def key(name: str) -> str:
        words = re.findall(r"[^\W\d_]+|\d+", name.rpartition("/")[2].rpartition(".")[0].casefold())
        return " ".join(word for word in words if not _HINT.match(word) and not _PHOTO_WORD.match(word))

    hinted = {name: hints for name in names if (hints := _HINT.findall(name.casefold()))}
    # A word in every path, as in a wrapping folder's name, marks nothing.
    fewest = min(map(len, hinted.values())) if len(hinted) == len(names) > 0 else 0
    hinted = {name: hints for name, hints in hinted.items() if len(hints) > fewest}
    images = {key(name): name for name in names if name not in hinted} if hinted else {}
    families: dict[str, Pairs] = defaultdict(list)
    for name, hints in hinted.items():
        if image := images.get(key(name)):
            families[hints[-1]].append((name, image))
    return families


def _is_plainer(companion: Path, image: Path, at_most: int) -> bool:
    try:
        own, other = np.asarray(load_image(companion)), np.asarray(load_image(image))
    except DataError:  # packing says what is wrong with the file
        return False
    if not math.isclose(own.shape[0] * other.shape[1], own.shape[1] * other.shape[0], rel_tol=0.02):
        return False
    if at_most == _GREY and companion.stem != image.stem and _is_jpeg(image) and not _is_jpeg(companion):
        return True  # computed from a photo, as superpixels are
    return _richness(own, _is_jpeg(companion)) < min(_richness(other, _is_jpeg(image)), at_most + 1)


def _is_jpeg(path: Path) -> bool:
    return path.suffix.lower() in (".jpg", ".jpeg")


def _richness(whole: np.ndarray, is_jpeg: bool) -> int:
    pixels = whole[:: 1 + len(whole) // _PROBE_SIDE, :: 1 + whole.shape[1] // _PROBE_SIDE].reshape(-1, 3)
    is_grey = not np.ptp(pixels, axis=1).any()
    # A mask that was saved as a JPEG has other tones along its edges.
    if is_grey and (np.minimum(pixels, 255 - pixels) <= 16 * is_jpeg).mean() > 0.95:
        return _TWO_TONES
    if len(np.unique(pixels, axis=0)) <= _FEW_TONES:
        return _FEW_GREYS if is_grey else _FEW_COLOURS
    return _GREY if is_grey else _COLOUR
