"""Finds and decodes images one by one, without packing them: for a model that only answers."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data_shards.conversion import USUAL, Conversion
from data_shards.errors import BrokenImageError, DataError, quietly
from data_shards.file_search import find_images
from data_shards.image_files import load_image, upright_rgb
from data_shards.image_set import ImageSet
from data_shards.layout import AUTOMATIC
from data_shards.sources.hub import is_hub_name
from data_shards.sources.in_memory import Content, Embedded, content_of, each_image, is_one_image
from data_shards.sources.listing import ImageReference, load
from data_shards.sources.resolve import SET_SUFFIXES, files_unless_images, is_set_file, resolve


def find_pictures(images: Any) -> list[Path | Embedded]:
    """The images of files, folders, anything that `pack` reads, or anything that a Python program holds."""
    if isinstance(images, ImageSet):
        return [Embedded(images.name(row), partial(images.image, row)) for row in range(len(images))]
    entries = each_image([images] if is_one_image(images) else images)
    return [one for entry in entries for one in (_inside(entry) if isinstance(entry, Path) else [entry])]


def find_each_once(paths: Iterable[Path]) -> list[Path | Embedded]:
    """For a command, whose paths may overlap."""
    return list(dict.fromkeys(find_pictures(list(dict.fromkeys(paths)))))


def names_many(path: str | os.PathLike[str]) -> bool:
    """Whether a path stands for a set of images, and not for one."""
    path = Path(path)
    is_part = ":" in str(path) and not path.exists()
    return path.is_dir() or is_part or (path.name.lower().endswith(SET_SUFFIXES) and path.exists())


def open_picture(image: Any, conversion: Conversion = USUAL, least_size: tuple[int, int] | None = None) -> Image.Image:
    """One image of any kind as RGB, by the rules of `pack`."""
    try:
        content = content_of(image)
    except (BrokenImageError, DataError) as error:
        raise DataError(f"{image}: {error}" if isinstance(image, Embedded) else str(error)) from None
    if isinstance(content, Image.Image):
        return upright_rgb(content, conversion)
    if isinstance(content, Path):
        return load_image(content, conversion, least_size)
    return load_image(image.name if isinstance(image, Embedded) else "The image", conversion, least_size, content)


def _inside(path: Path) -> Iterable[Path | Embedded]:
    if not names_many(path):
        return find_images([path])
    if path.is_dir() and not _holds_a_set(path):
        return find_images([path])
    spec = f"{path}:unlabelled" if path.suffix.lower() == ".zip" and not is_hub_name(str(path)) else str(path)
    with quietly():  # what it says of classes and columns is of no concern here
        listing = resolve(spec, None, replace(AUTOMATIC, label_column=(), concept_columns=())).read()
    is_a_list = path.is_file() and not is_set_file(path.name) and path.suffix.lower() != ".zip"
    return [
        Path(image)
        if is_a_list and isinstance(image, str)
        else Embedded(f"{path}/{name.removeprefix(f'{path.name}/')}", partial(_content, image))
        for name, image in zip(listing.names, listing.images, strict=True)
    ]


def _holds_a_set(folder: Path) -> bool:
    """Shards or Parquet files, with at most a few pictures that illustrate them."""
    return any(map(is_set_file, files_unless_images(folder)))


def _content(image: ImageReference) -> Content:
    loaded = load(image)
    return Image.fromarray(loaded) if isinstance(loaded, np.ndarray) else loaded
