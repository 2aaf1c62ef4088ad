"""Counts of a set, as plain text."""

from collections.abc import Sequence

import numpy as np

from data_shards.conversion import in_figures
from data_shards.errors import plain
from data_shards.image_set import ImageSet


def headline(images: ImageSet) -> str:
    """The set in one line."""
    shards = [shard for pack in images.packs for shard in pack.manifest.shards]
    skipped = sum(pack.manifest.skipped for pack in images.packs)
    parts = [
        _counted(len(images), "image", "images") + (f" ({skipped:,} more were skipped)" if skipped else ""),
        _counted(len(images.class_names), "class", "classes"),
        _counted(len(images.concept_names), "concept", "concepts"),
        _counted(len(shards), "shard", "shards"),
        f"{sum(shard.bytes for shard in shards) / 2**20:,.1f} MiB",
    ]
    return ", ".join(parts)


def conversions(images: ImageSet) -> list[str]:
    """How the pixels became 8-bit colours, where they were not."""
    lines = []
    for conversion in (pack.conversion for pack in images.packs):
        lines += [f"Bands or pages: {', '.join(map(str, conversion.bands))}"] if conversion.bands else []
        lines += [f"Black to white: {in_figures(conversion.levels)}"] if conversion.levels else []
    return list(dict.fromkeys(lines))


def summarise(images: ImageSet) -> str:
    """Sizes, duplicates, and counts by class and by concept."""
    shorter = images.sizes.min(axis=1)
    lines = [
        f"{plain(images.title)}: {headline(images)}",
        f"Shorter side: {shorter.min()} to {shorter.max()} pixels, median {np.median(shorter):.0f}",
        *conversions(images),
    ]
    if repeats := len(images) - len(np.unique(images.content_ids)):
        lines.append(f"Duplicates: {_counted(repeats, 'image is a copy', 'images are copies')} of another")
    if images.class_names:
        unknown, *counts = np.bincount(images.labels + 1, minlength=len(images.class_names) + 1).tolist()
        rows = [(name, [count]) for name, count in zip(images.class_names, counts, strict=True)]
        lines += _table("class", ["images"], rows + ([("(no label)", [unknown])] if unknown else []))
    if images.concept_names:
        tallies = np.stack([(images.concepts == value).sum(axis=0) for value in (1, 0, -1)], axis=1).tolist()
        lines += _table(
            "concept", ["present", "absent", "unknown"], list(zip(images.concept_names, tallies, strict=True))
        )
    return "\n".join(lines)


def _counted(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _table(title: str, headings: list[str], rows: Sequence[tuple[str, list[int]]]) -> list[str]:
    cells = [(title, headings), *((plain(name), [f"{count:,}" for count in counts]) for name, counts in rows)]
    width = max(len(name) for name, _ in cells)
    return ["", *(name.ljust(width) + "".join(cell.rjust(10) for cell in rest) for name, rest in cells)]
