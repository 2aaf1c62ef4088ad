"""SkinCON's 48 concepts on the images of Fitzpatrick17k, as three domains by skin tone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from data_shards.sources.cells import concept_value, whole_number
from data_shards.sources.labels import distinct_rows, read_concepts
from data_shards.sources.listing import Concepts, Listing, Source
from data_shards.sources.paths import locate
from data_shards.sources.text import read_table

FOLDERS = ("skincon", "SkinCON", "SkinCon", "fitzpatrick17k")
TONE_LISTS = {"I-II": "white_dataset.csv", "III-IV": "light_dataset.csv", "V-VI": "dark_dataset.csv"}
CLASS_NAMES = ("benign", "malignant", "non-neoplastic")
CONCEPT_NAMES = (
    *("Vesicle", "Papule", "Macule", "Plaque", "Abscess", "Pustule", "Bulla", "Patch", "Nodule", "Ulcer", "Crust"),
    *("Erosion", "Excoriation", "Atrophy", "Exudate", "Purpura/Petechiae", "Fissure", "Induration", "Xerosis"),
    *("Telangiectasia", "Scale", "Scar", "Friable", "Sclerosis", "Pedunculated", "Exophytic/Fungating"),
    *("Warty/Papillomatous", "Dome-shaped", "Flat topped", "Brown(Hyperpigmentation)", "Translucent"),
    *("White(Hypopigmentation)", "Purple", "Yellow", "Black", "Erythema", "Comedo", "Lichenification", "Blue"),
    *("Umbilicated", "Poikiloderma", "Salmon", "Wheal", "Acuminate", "Burrow", "Gray", "Pigmented", "Cyst"),
)
_SCALES = {"I-II": (1, 2), "III-IV": (3, 4), "V-VI": (5, 6)}
_ANNOTATIONS = "annotations_fitzpatrick17k.csv"
_IMAGE_FOLDERS = ("images", "", "finalfitz17k", "data/finalfitz17k")

# Line, file name, class and concepts.
_Entry = tuple[int, str, int, tuple[int, ...]]


def holds_skincon(folder: Path) -> bool:
    """Whether a folder has SkinCON's annotations or the lists by skin tone."""
    return any((folder / name).is_file() for name in (_ANNOTATIONS, *TONE_LISTS.values()))


def skincon_part_of(file: Path) -> str | None:
    """The skin tones of one of the three lists."""
    return next((part for part, name in TONE_LISTS.items() if name == file.name), None)


def skincon_source(folder: Path, part: str, roots: Sequence[Path] = ()) -> Source:
    """From the list for these tones if there is one, else from SkinCON's and Fitzpatrick17k's own tables."""

    def read() -> Listing:
        file = folder / TONE_LISTS[part]
        if file.is_file() or not (folder / _ANNOTATIONS).is_file():
            entries = list(_tone_list(file))
        else:
            file, entries = folder / _ANNOTATIONS, list(_joined_tables(folder, _SCALES[part]))
        homes = [folder.absolute(), *(root / name for root in roots for name in FOLDERS)]
        places = [home / inner for home in homes for inner in _IMAGE_FOLDERS]
        images, names = locate(file, [entry[:2] for entry in entries], places)
        kept = distinct_rows(file, [entry[0] for entry in entries], names, [entry[2:] for entry in entries])
        concepts = Concepts.named(CONCEPT_NAMES, np.array([entries[row][3] for row in kept]))
        labels = [entries[row][2] for row in kept]
        return Listing.of_files(images, [names[row] for row in kept], labels, CLASS_NAMES, concepts)

    return Source(f"{folder.resolve()}:{part}", read)


def _class_of(cell: str) -> int | None:
    if cell.casefold() in CLASS_NAMES:
        return CLASS_NAMES.index(cell.casefold())
    return number if (number := whole_number(cell)) in range(len(CLASS_NAMES)) else None


def _tone_list(file: Path) -> Iterator[_Entry]:
    table = read_table(file, ["ImageID"])
    name, label, vector = (table.required(name) for name in ("ImageID", "three_partition_label", "concept_values"))
    for line, cells in table.rows:
        values = [concept_value(value.strip()) for value in cells[vector].strip("[]").split(",")]
        known = tuple(value for value in values if value is not None)
        if (number := _class_of(cells[label])) is None or not len(values) == len(known) == len(CONCEPT_NAMES):
            raise table.error(line, f"expected a class from 0 to 2 and a list of {len(CONCEPT_NAMES)} zeros and ones")
        yield line, cells[name], number, known


def _joined_tables(folder: Path, scales: tuple[int, int]) -> Iterator[_Entry]:
    cases = read_table(folder / "fitzpatrick17k.csv", ["md5hash"])
    md5, label = cases.required("md5hash"), cases.required("three_partition_label")
    scale = cases.required("fitzpatrick_scale", "fitzpatrick")
    case_of = {cells[md5].casefold(): (line, cells) for line, cells in cases.rows}

    table = read_table(folder / _ANNOTATIONS, ["ImageID"])
    name, flag = table.required("ImageID"), table.required("Do not consider this image")
    concepts = read_concepts(table, [table.required(concept) for concept in CONCEPT_NAMES] + [flag])
    for (line, cells), (*values, flagged) in zip(table.rows, concepts.values.tolist(), strict=True):
        if flagged == 1:
            continue
        if (case := case_of.get(Path(cells[name]).stem.casefold())) is None:
            raise table.error(line, f"{cells[name]!r} is not in {cases.path}. Use the whole of that file")
        if whole_number(case[1][scale]) in scales:
            if (number := _class_of(case[1][label])) is None:
                raise cases.error(case[0], f"three_partition_label must be one of {', '.join(CLASS_NAMES)}")
            yield line, cells[name], number, tuple(values)
