"""Packs images into WebDataset shards and serves them as batches of views, in an order fixed by seed and step.

Names load on first use, so that a command line built on this package answers `--help` without importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from data_shards.conversion import Conversion
from data_shards.errors import DataError, UnmatchedTableError
from data_shards.layout import Layout
from data_shards.view import View

if TYPE_CHECKING:
    from data_shards.file_search import find_images
    from data_shards.image_files import load_image
    from data_shards.image_set import ImageSet
    from data_shards.loaders.api import choose_loader, eval_batches, eval_pixels, train_batches
    from data_shards.loaders.batch import Batch, Stream
    from data_shards.opening import check_spec, open_images, pack

_LAZY_NAMES = {
    "image_files": ("load_image",),
    "file_search": ("find_images",),
    "image_set": ("ImageSet",),
    "loaders.api": ("choose_loader", "eval_batches", "eval_pixels", "train_batches"),
    "loaders.batch": ("Batch", "Stream"),
    "opening": ("check_spec", "open_images", "pack"),
}

__all__ = [
    "Batch",
    "Conversion",
    "DataError",
    "ImageSet",
    "Layout",
    "Stream",
    "UnmatchedTableError",
    "View",
    "check_spec",
    "choose_loader",
    "eval_batches",
    "eval_pixels",
    "find_images",
    "load_image",
    "open_images",
    "pack",
    "train_batches",
]


def __getattr__(name: str) -> Any:
    if name == "commands":
        return import_module(f"{__name__}.commands")
    for module, names in _LAZY_NAMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
