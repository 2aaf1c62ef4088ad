"""Finds the images that only go with another one, such as its mask or thumbnail, and are no samples."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from data_shards.errors import DataError, log, some_of
from data_shards.image_files import load_image

_PAIRS_PROBED = 7
_FAMILIES_PROBED = 12
_FEW_TONES = 32
_PROBE_SIDE = 128
_FEW_EDGES = 0.15
_COMPARED_SIDE = 16
_SAME_PICTURE = 0.95
_GAP = re.compile(r"[\s_.-]")
# Images of different classes often share a name, so between folders only such a word makes a pair worth a look.
_HINT = re.compile(r"mask|seg|label|annot|truth|trimap|(?<![a-z])gt")
_PHOTO_WORD = re.compile(r"image|img|photo|rgb|sat")
_TWO_TONES, _FEW_GREYS, _FEW_COLOURS, _GREY, _COLOUR = range(5)

Pairs = list[tuple[str, str]]
"""Each possible companion, and the image that it would go with."""


class _Picture(NamedTuple):
    image: Image.Image
    is_jpeg: bool


def without_companions(folder: Path, names: list[str]) -> list[str]:
    """Names suggest the pairs, and the pixels decide: a companion is plainer than its image, or a smaller copy."""
    found: set[str] = set()
    for families, richest in ((_by_suffix(names), _GREY), (_by_hint(names), _FEW_COLOURS), (_by_folder(names), None)):
        for pairs in sorted(families.values(), key=len, reverse=True)[:_FAMILIES_PROBED]:
            richest = richest and (richest if len(pairs) > 1 else _FEW_COLOURS)  # one pair of names may be chance
            probes = _probes(pairs)
            goes_with = partial(_goes_with, at_most=richest)
            if 2 * sum(_judge(goes_with, folder / one, folder / other) for one, other in probes) > len(probes):
                found.update(companion for companion, _ in pairs)
    if not found:
        return names
    log.warning(
        "%s: %d images are masks or small copies of others, and are left out: %s. A list or table can name them.",
        *(folder, len(found), some_of(sorted(found), 3)),
    )
    return [name for name in names if name not in found]


def are_derived(folder: Path, pairs: Pairs) -> bool:
    """For pairs that only share a name or number, as classes' files may: every probe must be a picture's companion."""

    def is_derived(own: _Picture, other: _Picture) -> bool:
        return _richness(other) >= _GREY and _goes_with(own, other, _GREY)

    return all(_judge(is_derived, folder / one, folder / other) for one, other in _probes(pairs))


def _probes(pairs: Pairs) -> Pairs:
    return pairs[:: -(-len(pairs) // _PAIRS_PROBED)]


def _by_folder(names: Sequence[str]) -> dict[str, Pairs]:
    """`cat/small/a.jpg`, `small/cat/a.jpg` or `small/a.jpg` for `cat/a.jpg`, by the folder that is added."""
    by_stem = {name.rpartition(".")[0] or name: name for name in names}
    namesakes: dict[str, list[str]] = defaultdict(list)
    for stem in by_stem:
        namesakes[stem.rpartition("/")[2]].append(stem)
    families: dict[str, Pairs] = defaultdict(list)
    gathered: dict[str, Pairs] = defaultdict(list)
    for stems in (stems for stems in namesakes.values() if len(stems) > 1):
        for stem in stems:
            parts = stem.split("/")
            for i, part in enumerate(parts[:-1]):
                if image := by_stem.get("/".join(parts[:i] + parts[i + 1 :])):
                    families[part].append((by_stem[stem], image))
        if len(stems) == 2:
            for one, other in (stems, stems[::-1]):
                gathered[one.rpartition("/")[0] + "/"].append((by_stem[one], by_stem[other]))
    # A folder that copies just one other may be a class, such as low resolution.
    return families | {
        name: pairs for name, pairs in gathered.items() if len({image.rpartition("/")[0] for _, image in pairs}) > 1
    }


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


def _judge(test: Callable[[_Picture, _Picture], bool], *files: Path) -> bool:
    try:
        own, other = (_Picture(load_image(file), file.suffix.lower() in (".jpg", ".jpeg")) for file in files)
    except DataError:  # packing says what is wrong with the file
        return False
    return test(own, other)


def _goes_with(own: _Picture, other: _Picture, at_most: int | None) -> bool:
    """Whether it is a smaller copy, or plainer and no richer than `at_most`, if that is given."""
    if _is_smaller_copy(own.image, other.image):
        return True
    (width, height), (other_width, other_height) = own.image.size, other.image.size
    if at_most is None or not math.isclose(width * other_height, height * other_width, rel_tol=0.02):
        return False
    richness, other_richness = _richness(own), _richness(other)
    if at_most == _GREY and richness == other_richness == _COLOUR:  # superpixels have many colours, in flat patches
        return _edges(own.image) < min(_FEW_EDGES, _edges(other.image) / 3)
    return richness < min(other_richness, at_most + 1)


def _is_smaller_copy(own: Image.Image, other: Image.Image) -> bool:
    """Whether it shows the whole of the other picture, or its middle as a square thumbnail does."""
    if own.width * own.height >= other.width * other.height:
        return False
    size = (max(2, min(_COMPARED_SIDE, min(own.size) // 2)),) * 2
    grey = other.convert("L")
    small, *views = (
        np.asarray(one.resize(size, Image.Resampling.BILINEAR), float).ravel()
        for one in (own.convert("L"), grey, ImageOps.fit(grey, own.size))
    )
    return any(small.std() * view.std() > 0 and np.corrcoef(small, view)[0, 1] > _SAME_PICTURE for view in views)


def _edges(image: Image.Image) -> float:
    """The share of pixels that differ from their left neighbour."""
    rows = np.asarray(image)[:: 1 + image.height // _PROBE_SIDE]
    return float((rows[:, 1:] != rows[:, :-1]).any(axis=2).sum() / (len(rows) * image.width))


def _richness(picture: _Picture) -> int:
    whole = np.asarray(picture.image)
    pixels = whole[:: 1 + len(whole) // _PROBE_SIDE, :: 1 + whole.shape[1] // _PROBE_SIDE].reshape(-1, 3)
    is_grey = not np.ptp(pixels, axis=1).any()
    # A mask that was saved as a JPEG has other tones along its edges.
    if is_grey and (np.minimum(pixels, 255 - pixels) <= 16 * picture.is_jpeg).mean() > 0.95:
        return _TWO_TONES
    if len(np.unique(pixels, axis=0)) <= _FEW_TONES:
        return _FEW_GREYS if is_grey else _FEW_COLOURS
    return _GREY if is_grey else _COLOUR
