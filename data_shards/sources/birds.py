"""CUB-200-2011 with its 112 concepts, and the Waterbirds tasks that borrow them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_shards.errors import DataError, log
from data_shards.sources.cells import whole_number
from data_shards.sources.labels import distinct_rows
from data_shards.sources.listing import Concepts, Listing, Source
from data_shards.sources.paths import locate, normal_path
from data_shards.sources.text import numbered_lines, read_table, read_text

CUB_FOLDERS = ("cub", "CUB", "CUB_200_2011", "cub/CUB_200_2011", "CUB/CUB_200_2011")
WATERBIRDS_FOLDERS = tuple(
    f"{above}{name}"
    for above in ("", "waterbirds/")
    for name in ("waterbirds", "waterbird_complete95_forest2water2", "waterbirds_v1.0")
)
# Zero-based attribute numbers of Koh et al. (2020). Fixed here, since their selection rests on a random split.
CONCEPT_ATTRIBUTES = (
    *(1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56, 57, 59, 63, 64),
    *(69, 70, 72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119, 125, 126, 131, 132, 134, 145, 149),
    *(151, 152, 153, 157, 158, 163, 164, 168, 172, 178, 179, 181, 183, 187, 188, 193, 194, 196, 198, 202, 203, 208),
    *(209, 211, 212, 213, 218, 220, 221, 225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253, 254, 259, 260, 262),
    *(268, 274, 277, 283, 289, 292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311),
)
APPROXIMATE = (
    "The CUB concepts are approximate: attributes/image_attribute_labels.txt is absent, "
    "so they are the class attributes at 50%."
)
_ATTRIBUTE_COUNT = 312
_NOT_VISIBLE = 1


@dataclass(frozen=True)
class _Cub:
    """CUB's annotations, with a row for each image."""

    ids: np.ndarray
    paths: list[str]
    labels: np.ndarray
    is_training: np.ndarray
    class_names: list[str]


def cub_folder(folder: Path) -> Path | None:
    """The folder with CUB's lists: this one, or the one that its archive unpacks to."""
    return next(
        (inner for inner in (folder, folder / "CUB_200_2011") if (inner / "image_class_labels.txt").is_file()), None
    )


def cub_source(folder: Path, part: str, _: Sequence[Path] = ()) -> Source:
    """The official training or test split. Every image carries its class's concepts."""
    folder = cub_folder(folder) or folder

    def read() -> Listing:
        cub = _read_cub(folder)
        rows = np.flatnonzero(cub.is_training == (part == "train"))
        images, names = locate(
            folder / "images.txt", [(cub.ids[row], cub.paths[row]) for row in rows], [folder / "images"]
        )
        concepts, notes = _concepts_of(folder, cub, cub.labels[rows])
        return Listing.of_files(images, names, cub.labels[rows], cub.class_names, concepts, notes)

    return Source(f"{folder.resolve()}:{part}", read)


def holds_waterbirds(folder: Path) -> bool:
    """Whether a folder has Waterbirds' metadata."""
    if not (path := folder / "metadata.csv").is_file():
        return False
    with path.open("rb") as file:
        return b"placefilename" in file.read(4096).translate(None, b"\0 _-").lower()


def waterbirds_source(folder: Path, part: str, roots: Sequence[Path] = ()) -> Source:
    """`source` is training birds on their usual background; `target` is test birds on the other one."""
    return Source(f"{folder.resolve()}:{part}", lambda: _read_waterbirds(folder.absolute(), part, roots))


def _read_waterbirds(folder: Path, part: str, roots: Sequence[Path]) -> Listing:
    table = read_table(folder / "metadata.csv", ["img_filename"])
    path, *columns = (table.required(name) for name in ("img_filename", "y", "split", "place"))
    wanted_split = {"source": 0, "validation": 1, "target": 2}[part.removesuffix("200")]
    entries, kinds = [], []
    for line, cells in table.rows:
        kind, split, place = (whole_number(cells[column]) for column in columns)
        if kind not in (0, 1) or place not in (0, 1) or split not in (0, 1, 2):
            raise table.error(line, "y and place must be 0 or 1, and split 0, 1 or 2")
        if split == wanted_split and (kind == place) == (wanted_split == 0):
            entries.append((line, cells[path]))
            kinds.append(int(kind == 1))
    images, names = locate(
        table.path, entries, [folder, *(root / name for root in roots for name in WATERBIRDS_FOLDERS)]
    )
    kept = distinct_rows(table.path, [line for line, _ in entries], names, kinds)

    places = [above / name for above in (*roots, *folder.parents[:2]) for name in CUB_FOLDERS]
    if (annotations := next(filter(None, map(cub_folder, places)), None)) is None:
        raise DataError(
            f"Waterbirds takes its species and concepts from CUB's annotations, which were not found. "
            f"Put the folder CUB_200_2011 beside {folder}; its images are not needed."
        )
    cub = _read_cub(annotations)
    species_of = dict(zip(cub.paths, cub.labels.tolist(), strict=True))
    for line, written in entries:
        if normal_path(written) not in species_of:
            raise table.error(line, f"{written!r} is not in {annotations / 'images.txt'}. Use the original of both")
    species = np.array([species_of[normal_path(entries[row][1])] for row in kept])
    listing = Listing.of_files(
        images, [names[row] for row in kept], species, cub.class_names, *_concepts_of(annotations, cub, species)
    )
    if part.endswith("200"):
        return listing
    return replace(listing, labels=np.array(kinds)[kept], class_names=("landbird", "waterbird"))


def _numbered(path: Path) -> dict[int, str]:
    """A file of lines `<id> <text>`."""
    found: dict[int, str] = {}
    for number, line in numbered_lines(path):
        first, *rest = line.split(maxsplit=1)
        if (key := whole_number(first)) is None or not rest or found.setdefault(key, rest[0]) != rest[0]:
            raise DataError(
                f"{path}, line {number}: expected a new id and a value, not {line[:80]!r}. Use CUB's own file."
            )
    return found


def _read_cub(folder: Path) -> _Cub:
    paths, classes = _numbered(folder / "images.txt"), _numbered(folder / "classes.txt")

    def for_each_image(name: str, meanings: dict[str, int]) -> np.ndarray:
        values = _numbered(folder / name)
        for image in paths:
            if values.get(image) not in meanings:
                raise DataError(f"{folder / name} has no valid value for image {image}. Use CUB's own file.")
        return np.array([meanings[values[image]] for image in paths], np.int64)

    if sorted(classes) != list(range(1, len(classes) + 1)):
        raise DataError(f"{folder / 'classes.txt'} must number its classes from 1 without gaps. Use CUB's own file.")
    return _Cub(
        np.array(list(paths), np.int64),
        [normal_path(path) for path in paths.values()],
        for_each_image("image_class_labels.txt", {str(number): number - 1 for number in classes}),
        for_each_image("train_test_split.txt", {"0": 0, "1": 1}) == 1,
        [classes[number] for number in sorted(classes)],
    )


def _concepts_of(folder: Path, cub: _Cub, labels: np.ndarray) -> tuple[Concepts, list[str]]:
    places = [above / "attributes.txt" for above in (folder, folder / "attributes", folder.absolute().parent)]
    names_file = next((path for path in places if path.is_file()), places[-1])
    if sorted(names := _numbered(names_file)) != list(range(1, _ATTRIBUTE_COUNT + 1)):
        raise DataError(f"{names_file} must name the attributes 1 to {_ATTRIBUTE_COUNT}. Use CUB's own file.")
    votes = folder / "attributes" / "image_attribute_labels.txt"
    shares = folder / "attributes" / "class_attribute_labels_continuous.txt"
    source = votes if votes.is_file() else shares
    lines = read_text(source).split("\n")
    try:
        by_class = _majority(lines, cub, votes) if source == votes else np.loadtxt(lines, ndmin=2) >= 50
        values = by_class[labels][:, CONCEPT_ATTRIBUTES]
    except (ValueError, IndexError) as error:
        raise DataError(f"Cannot read {source} ({error}). Use CUB's own file.") from None
    return Concepts.named([names[k + 1] for k in CONCEPT_ATTRIBUTES], values), [] if source == votes else [APPROXIMATE]


def _majority(lines: list[str], cub: _Cub, file: Path) -> np.ndarray:
    """[classes, 312]: the vote of each class's training images. A tie is present; no vote at all is unknown."""
    if odd := sum(len(line.split()) > 5 for line in lines):
        log.info("%s: %d rows have a sixth field; only the first four are used", file, odd)
    image, attribute, present, certainty = np.loadtxt(lines, np.int64, usecols=range(4), ndmin=2).T
    voter_class = np.full(cub.ids.max() + 1, -1)
    voter_class[cub.ids[cub.is_training]] = cub.labels[cub.is_training]
    counted = (voter_class[image] >= 0) & ((present == 1) | (certainty != _NOT_VISIBLE))
    tally = np.zeros((len(cub.class_names), _ATTRIBUTE_COUNT, 2), np.int64)
    np.add.at(tally, (voter_class[image[counted]], attribute[counted] - 1, present[counted]), 1)
    return np.where(tally.any(axis=2), tally[..., 1] >= tally[..., 0], -1)
