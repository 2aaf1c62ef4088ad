"""A picture of what training sees: some images of a set, each in several views."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from data_shards.errors import plain
from data_shards.image_set import ImageSet
from data_shards.loaders.api import train_batches
from data_shards.loaders.batch import Stream
from data_shards.loaders.memory import SMALL_SIDE
from data_shards.storage import unwritable, written_atomically
from data_shards.view import View

_IMAGES = 12
_TILE = 112
_GAP = 4
_HEADING = 18
_MARGIN = 64


def write_contact_sheet(images: ImageSet, path: Path, views: Mapping[str, View] | None = None) -> None:
    """Draws a column for each image and a row for each view, by default the evaluation, weak and SimCLR views."""
    views = views or _usual_views(images)
    images = images.subset(np.argsort(images.content_ids))  # or the first domain would fill the sheet
    chosen = images.subset(_one_class_after_another(images.labels)[:_IMAGES])
    stream = Stream(chosen, len(chosen), views)
    with closing(
        train_batches({"sheet": stream}, loader="workers", seed=0, start_step=0, device="cpu", workers=0)
    ) as steps:
        batch = next(steps)["sheet"]

    pitch = _TILE + _GAP
    sheet = Image.new("RGB", (_MARGIN + pitch * len(chosen), _HEADING + pitch * len(views)), "gainsboro")
    draw = ImageDraw.Draw(sheet)
    for column, label in enumerate(chosen.labels.tolist()):
        caption = chosen.class_names[label] if label >= 0 else Path(chosen.name(column)).name
        draw.text((_MARGIN + pitch * column, _GAP), plain(caption)[:20], fill="black")
    for row, (name, pixels) in enumerate(batch.views.items()):
        top = _HEADING + pitch * row
        draw.text((_GAP, top + _TILE // 2), name, fill="black")
        for column, tile in zip(batch.index.tolist(), (pixels * 255).round().byte().permute(0, 2, 3, 1), strict=True):
            sheet.paste(Image.fromarray(tile.numpy()).resize((_TILE, _TILE)), (_MARGIN + pitch * column, top))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with written_atomically(path) as file:
            sheet.save(file, "PNG")
    except OSError as error:
        raise unwritable(path, error) from None


def _one_class_after_another(labels: np.ndarray) -> np.ndarray:
    """Rows with the first image of every class first, then the second of every class, and so on."""
    order = np.argsort(labels, kind="stable")
    rank_in_class = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return order[np.argsort(rank_in_class, kind="stable")]


def _usual_views(images: ImageSet) -> dict[str, View]:
    simclr = View(_TILE, jitter=0.8, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, greyscale=0.2, blur=0.5)
    if images.sizes.max() <= SMALL_SIDE:  # digits must not be flipped or cropped to pieces
        weak, strong = View(_TILE, rotate=10, translate=0.1, zoom=0.1), replace(simclr, scale=(0.6, 1))
    else:
        weak = View(_TILE, crop_fraction=0.875, random_crop=True, flip=0.5)
        strong = replace(simclr, scale=(0.08, 1), flip=0.5)
    return {"evaluation": View(_TILE), "weak": weak, "strong 1": strong, "strong 2": strong}
