"""Packs the images that a Python program holds, so that they train and are scored as any others."""

import hashlib
import io
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from data_shards.conversion import USUAL, Conversion
from data_shards.errors import DataError
from data_shards.image_files import upright_rgb
from data_shards.names import in_natural_order
from data_shards.sources.in_memory import Embedded, content_of, each_image, own_labels
from data_shards.sources.listing import Concepts, ImageReference, Listing, Member, printable
from data_shards.storage import cache_folder, unwritable

_DEEP_MODES = ("I", "F", "I;16", "I;16B", "I;16L")


def pack_held(
    images: Any,
    labels: Sequence[Any] | None = None,
    concepts: Concepts | None = None,
    folder: Path | None = None,
    conversion: Conversion = USUAL,
    skip_broken: bool = False,
) -> Path:
    """Returns the shards' folder, by default one in the cache. Each image is asked for once.

    Without `labels`, a data set's own are used. A label of None is unknown.
    """
    from data_shards.packing import PackOptions, write_pack  # webdataset imports torch

    if not (entries := each_image(images)):
        raise DataError("No images were given.")
    if labels is None:
        labels = own_labels(images) or [None] * len(entries)
    concepts = concepts or Concepts.none(len(entries))
    for kind, count in (("labels", len(labels)), ("rows of concepts", len(concepts.values))):
        if count != len(entries):
            raise DataError(f"There are {len(entries):,} images and {count:,} {kind}. Give one for each image.")
    class_names = in_natural_order(str(label) for label in labels if label is not None)
    places = {name: place for place, name in enumerate(class_names)}
    numbers = np.array([-1 if label is None else places[str(label)] for label in labels], np.int64)
    digest = hashlib.sha256(json.dumps([class_names, concepts.names, repr(conversion)]).encode())
    digest.update(numbers.tobytes() + concepts.values.tobytes())
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(prefix=".held-", dir=cache_folder()) as spool:
            references = [_reference(entry, spool, digest) for entry in entries]  # type: ignore[arg-type]
            spool.flush()
            names = [printable(str(entry)) for entry in entries]
            listing = Listing("the given images", names, references, numbers, class_names, concepts)
            options = PackOptions(skip_broken=skip_broken, overwrite=folder is None, conversion=conversion)
            folder = folder or cache_folder() / "packed" / f"held-{digest.hexdigest()[:32]}"
            write_pack(listing, folder, options)
    except OSError as error:
        raise unwritable(cache_folder(), error) from None
    return folder


def _reference(entry: Path | Embedded, spool: BinaryIO, digest: Any) -> ImageReference:
    """An image that has no file goes to the end of `spool`."""
    try:
        content = content_of(entry)
    except (DataError, OSError) as error:
        raise DataError(f"{entry}: {error}") from error
    if isinstance(content, Path):
        digest.update(f"{content.absolute()!r} {content.exists() and content.stat().st_ctime_ns}".encode())
        return str(content.absolute())
    data = _encoded(content) if isinstance(content, Image.Image) else content
    digest.update(hashlib.sha256(data).digest())
    return Member(spool.name, spool.tell(), spool.write(data))


def _encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    if image.mode in _DEEP_MODES:
        image.save(file, "TIFF")
    else:
        pixels = upright_rgb(image)
        pixels.info.clear()
        pixels.save(file, "PNG", compress_level=1)
    return file.getvalue()
