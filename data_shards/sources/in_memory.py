"""Images that a Python program holds: paths, PIL images, arrays, tensors, torch data sets and Hugging Face data sets.

None of those libraries is imported. Their objects are known by what they can do.
"""

import io
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from data_shards.errors import DataError, some_of

Content = Path | bytes | Image.Image
"""A file, a file's bytes, or a picture."""
_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-3  # resizing a tensor can leave it just outside 0..1
_KINDS = "paths, PIL images, arrays, tensors, a torch data set or a Hugging Face data set"


@dataclass(frozen=True)
class Embedded:
    """An image without a file of its own. It is fetched when it is needed."""

    name: str
    fetch: Callable[[], Content]

    def __str__(self) -> str:
        return self.name


def is_one_image(value: Any) -> bool:
    """An array of three axes is one image if it has a channel axis, and otherwise several grey ones."""
    if isinstance(value, str | os.PathLike | bytes | Image.Image | Embedded):
        return True
    if not _is_array(value) or _holds_objects(value):
        return False
    return value.ndim == 2 or (value.ndim == 3 and (value.shape[2] in _CHANNELS or _has_channels_first(value)))


def each_image(images: Any) -> list[Path | Embedded]:
    """One entry for each row of a collection. A data set's images are not loaded yet."""
    rows, lock = _rows(images), threading.Lock()

    def fetch(row: int) -> Content:
        with lock:  # a data set need not be safe for threads
            value = rows[row]
        return content_of(value)

    def entry(row: int) -> Path | Embedded:
        value = rows[row] if isinstance(rows, list) else None
        if isinstance(value, str | os.PathLike):
            return Path(value)
        return value if isinstance(value, Embedded) else Embedded(f"image {row}", partial(fetch, row))

    return [entry(row) for row in range(len(rows))]


def content_of(value: Any) -> Content:
    """The image in one row, which may be a pair with its label, or a mapping."""
    if isinstance(value, Embedded):
        return value.fetch()
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if isinstance(value, bytes | Image.Image):
        return value
    if isinstance(value, tuple) and value:
        return content_of(value[0])
    if isinstance(value, Mapping):
        is_a_file = "bytes" in value
        return content_of(value["bytes"] or value.get("path") if is_a_file else value[_key(value, "image")])
    if _is_array(value) and not _holds_objects(value):
        return _from_array(value)
    raise DataError(f"A value of type {type(value).__name__} is not an image. Give {_KINDS}.")


def own_labels(images: Any) -> list[Any] | None:
    """The class of each row of a data set, by name where it has names. An unknown one is None."""
    if _is_hugging_face(images):
        named = [name for name, feature in images.features.items() if hasattr(feature, "names")]
        column = named[0] if len(named) == 1 else _key(images.features, "label", needed=False)
        if column is None:
            return None
        return _named(images.with_format(None)[column], getattr(images.features[column], "names", None))
    if hasattr(images, "dataset") and hasattr(images, "indices"):  # torch's Subset
        labels = own_labels(images.dataset)
        return labels and [labels[row] for row in images.indices]
    names = getattr(images, "classes", None)
    if hasattr(images, "targets") and not getattr(images, "target_transform", None):
        return _named(images.targets, names)
    rows = _rows(images)
    if isinstance(rows[0], tuple) and len(rows[0]) > 1:
        return _named((rows[row][1] for row in range(len(rows))), None if hasattr(images, "targets") else names)
    if isinstance(rows[0], Mapping) and (key := _key(rows[0], "label", needed=False)):
        return _named((rows[row][key] for row in range(len(rows))), names)
    return None


def _named(labels: Iterable[Any], names: Sequence[str] | None) -> list[Any]:
    values = [label.item() if getattr(label, "ndim", None) == 0 else label for label in labels]
    if names is None:
        return values
    return [(names[value] if value >= 0 else None) if isinstance(value, int) else value for value in values]


def _rows(images: Any) -> Any:
    """Something with a length, indexed by position."""
    if isinstance(images, Mapping):
        if any(map(_is_hugging_face, images.values())):
            raise DataError(f"This data set has the splits {some_of(images)}. Give one, as in data['train'].")
        images = images[_key(images, "image")]  # a slice of a Hugging Face data set comes as its columns
    if _is_hugging_face(images):
        found = [name for name, feature in images.features.items() if type(feature).__name__ == "Image"]
        column = found[0] if len(found) == 1 else _key(images.features, "image")
        images = images.with_format(None).select_columns([column])
        if column in found:  # the files' own bytes, so that they are read by the same rules as any file
            images = images.cast_column(column, type(images.features[column])(decode=False))
        images = images[column] if hasattr(images, "__len__") else (row[column] for row in images)
    elif hasattr(images, "iloc"):
        is_wide = images.ndim == 2 and images.shape[1] > 1
        images = (images[_key(images.columns, "image")] if is_wide else images).to_numpy()
    if _is_array(images):
        if _holds_objects(images) and images.size == len(images):
            images = images.reshape(-1).tolist()
        elif images.ndim < 3:
            raise DataError(
                f"An array of shape {tuple(images.shape)} is no set of images. "
                "Reshape it to [images, height, width] or [images, height, width, channels]."
            )
    elif not (hasattr(images, "__len__") and hasattr(images, "__getitem__")) or _only_iterates(images):
        if not isinstance(images, Iterable):
            raise DataError(f"A value of type {type(images).__name__} holds no images. Give {_KINDS}.")
        images = list(images)
    return list(images) if isinstance(images, tuple) else images


def _key(names: Iterable[Any], kind: str, needed: bool = True) -> Any:
    usual = {"image": ("image", "img", "path", "file", "filename"), "label": ("label", "labels", "class", "target")}
    key = next((key for key in usual[kind] if key in names), None)
    if key is None and needed:
        raise DataError(f"None of {some_of(map(str, names))} is known to hold the images. Name that column 'image'.")
    return key


def _from_array(value: Any) -> Content:
    channels_first = value.ndim == 3 and _has_channels_first(value)
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    pixels = np.moveaxis(np.asarray(value), 0, 2) if channels_first else np.asarray(value)
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        raise DataError(f"An array of shape {tuple(value.shape)} is not an image of 1, 3 or 4 channels.")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if pixels.dtype in (np.uint16, np.int16):  # as a file, it gets the scale of the other deep images
        tifffile.imwrite(file := io.BytesIO(), pixels, photometric="rgb" if pixels.ndim == 3 else "minisblack")
        return file.getvalue()
    if pixels.dtype != np.uint8:
        low, high, top = float(pixels.min()), float(pixels.max()), 255 if pixels.dtype.kind in "iu" else 1
        if not -_ROUNDING <= low <= high <= top + _ROUNDING:
            raise DataError(
                f"An image of {pixels.dtype} has values from {low:.3g} to {high:.3g}. Give floats from 0 to 1, or "
                "uint8 or uint16, without normalising them: the model does that itself."
            )
        pixels = np.rint(pixels.astype(np.float32) * (255 / top)).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(pixels))


def _has_channels_first(value: Any) -> bool:
    """Where both ends could be the channels, tensors have them first and arrays last."""
    return value.shape[0] in _CHANNELS and (value.shape[2] not in _CHANNELS or hasattr(value, "detach"))


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(value, "detach")


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "OUS"


def _is_hugging_face(value: Any) -> bool:
    return hasattr(value, "cast_column") and hasattr(value, "features")


def _only_iterates(value: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(value).__mro__)
