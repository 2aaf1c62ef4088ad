"""Parquet files that hold the images themselves, as Hugging Face's data sets do."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np

from data_shards.errors import DataError, log, some_of
from data_shards.layout import Layout, flag
from data_shards.names import loose, positions_of
from data_shards.sources.archives import unpacked
from data_shards.sources.cells import Coding
from data_shards.sources.class_columns import class_columns, read_classes
from data_shards.sources.concept_columns import concept_columns, read_concept_columns
from data_shards.sources.headings import matching
from data_shards.sources.listing import Listing, Member, Source, origin_of, printable
from data_shards.sources.rows import Row, Rows
from data_shards.sources.tables import UNLABELLED_PARTS, ignored_in
from data_shards.sources.text import Table
from data_shards.sources.typed_tables import class_labels, open_parquet, parquet_rows, reading

_IMAGES_AT_ONCE = 64


def image_columns(file: Path) -> list[str]:
    """The columns of bytes, bare or beside a path."""
    return [
        field.name
        for field in open_parquet(file).schema_arrow
        if re.match(r"(struct<.*bytes: )?\w*binary", str(field.type))
    ]


def files_of_split(where: Path, files: Sequence[Path], part: str | None) -> Sequence[Path] | None:
    """Files are named by their split, as `train-00000-of-00002.parquet` or `train/0.parquet`.

    None if the part only says that the images are unlabelled.
    """
    splits: dict[str, list[Path]] = {}
    for file in files:
        name = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", file.stem)
        splits.setdefault("/".join(filter(None, [*file.relative_to(where).parent.parts, name])), []).append(file)
    if part and part in UNLABELLED_PARTS and not any(name.endswith(part) for name in splits):
        return None
    fitting = [name for name in splits if not part or f"/{loose(part)}/" in f"/{loose(name)}/"]
    if len(fitting) != 1:
        names = [name.removeprefix("data/").removesuffix("/data") for name in splits]
        raise DataError(f"{where} holds the splits {some_of(names)}. Choose one, as in {where}:{names[0]}.")
    return splits[fitting[0]]


def parquet_source(where: Path, files: Sequence[Path], part: str | None, layout: Layout) -> Source:
    if (chosen := files_of_split(where, files, part)) is None:
        layout = replace(layout, label_column=(), concept_columns=())
    files = chosen or files
    return Source(
        " ".join([repr(layout), *(str(file.resolve()) for file in files)]),
        lambda: _listing(where, files, layout),
        files=lambda: files,
        headings=lambda: open_parquet(files[0]).schema_arrow.names,
    )


def _listing(where: Path, files: Sequence[Path], layout: Layout) -> Listing:
    column, named = _image_column(files[0], layout), class_labels(files[0])
    header = next(parquet_rows(files[0]))[1]
    if odd := [file for file in files if (next(parquet_rows(file))[1], class_labels(file)) != (header, named)]:
        raise DataError(f"{odd[0]} has other columns or classes than {files[0]}. Give them as separate domains.")
    images, names = [], []
    for file in files:
        members, paths = _images(file, column)
        images += members
        names += [printable(f"{file.name}/{path or row}") for row, path in enumerate(paths)]
    whole = Table(files[0], 1, [column, *header], Rows.of(_rows(files, names, bool(header)), len(header) + 1))
    table = whole.without([i for i in matching(whole.header, layout.names("ignore_columns")) if i])
    if layout.label_column is None and len(declared := [name for name in named if name in table.header]) == 1:
        layout = replace(layout, label_column=declared)
    coding = Coding(layout.knowing(name for names in named.values() for name in names))
    classes = class_columns(table, 0, layout, coding)
    columns = concept_columns(table, {0, *classes}, layout, coding)
    labels, class_names = read_classes(table, classes, coding)
    if len(classes) == 1 and (declared_names := named.get(table.header[classes[0]])):
        order = np.argsort(positions_of(class_names, declared_names), kind="stable")
        labels, class_names = np.append(np.argsort(order), -1)[labels], tuple(class_names[i] for i in order)
    log.info(
        "%s: images from %r; classes from %s; %s",
        *(
            where,
            column,
            some_of(table.names(classes)) or "no column",
            ignored_in(whole, table.names([0, *classes, *columns])),
        ),
    )
    return Listing(origin_of(where), names, images, labels, class_names, read_concept_columns(table, columns, coding))


def _rows(files: Sequence[Path], names: Sequence[str], has_cells: bool) -> Iterator[Row]:
    rows = (row for file in files for row in islice(parquet_rows(file), 1, None)) if has_cells else repeat((1, []))
    return ((line, [name, *cells]) for name, (line, cells) in zip(names, rows, strict=has_cells))


def _image_column(file: Path, layout: Layout) -> str:
    found = image_columns(file)
    chosen = [found[i] for i in matching(found, layout.names("image_column"))] or found
    if len(chosen) != 1:
        raise DataError(
            f"{file}: each of {some_of(found)} holds images. Choose one, as in {flag('image_column', found[0])}."
        )
    return chosen[0]


def _images(file: Path, column: str) -> tuple[list[Member], list[str]]:
    """Images are read by offset, so their bytes are laid end to end in the cache."""

    def unpack(folder: Path) -> None:
        ends, paths = [0], []
        with (folder / "images").open("wb") as images:
            for cell in _cells(file, column):
                data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
                ends.append(ends[-1] + images.write(data or b""))
                paths.append(path)
        (folder / "index.json").write_text(json.dumps([ends, paths]))

    folder = unpacked(file, unpack, column)
    ends, paths = json.loads((folder / "index.json").read_bytes())
    return [Member(str(folder / "images"), start, end - start) for start, end in pairwise(ends)], paths


def _cells(file: Path, column: str) -> Iterator[Any]:
    with reading(file, "Parquet"):
        for batch in open_parquet(file).iter_batches(_IMAGES_AT_ONCE, columns=[column]):
            yield from batch.column(0).to_pylist()
