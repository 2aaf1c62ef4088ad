"""From what the user names to an ImageSet, packing into the cache on the way if need be."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from data_shards.cache import cached_pack
from data_shards.conversion import USUAL, Conversion
from data_shards.damage import open_checked
from data_shards.errors import log
from data_shards.image_set import ImageSet
from data_shards.layout import AUTOMATIC, Layout
from data_shards.manifest import PackedSet
from data_shards.reading import Specs, announce, check_layout, is_read_ahead, read_ahead, read_aloud, resolve_all
from data_shards.scales import on_one_scale
from data_shards.sources.concept_table import ConceptTable, read_concept_table
from data_shards.sources.listing import Listing, Source
from data_shards.turns import one_rank_first


def check_spec(spec: Specs, root: Path | None = None) -> None:
    """Raises DataError if a spec names nothing readable. It packs and downloads nothing."""
    resolve_all(spec, root)


def open_images(
    spec: Specs,
    *,
    root: Path | None = None,
    concepts: Path | None = None,
    skip_broken: bool = False,
    layout: Layout = AUTOMATIC,
    conversion: Conversion = USUAL,
) -> ImageSet:
    """Opens packed shards, or anything that `pack` reads, which is then packed once into the cache.

    Several specs are several domains, joined by class and concept name. `concepts` replaces the sets' own.
    """
    with one_rank_first(f"opening {spec}"):
        images = open_sources(*_read(spec, root, concepts, layout), skip_broken, conversion)
        return images if conversion.levels else on_one_scale([images])[0]


def open_sources(
    sources: Sequence[Source], table: ConceptTable | None, skip_broken: bool, conversion: Conversion
) -> ImageSet:
    """For a caller that reads all its sets before it packs any. Without levels, each keeps its own scale."""

    def check_before_packing(listing: Listing) -> None:
        if table and len(sources) == 1:
            table.join(listing.full_names(), listing.labels, listing.class_names, quiet=True)

    def opened(source: Source) -> PackedSet:
        if source.packed:
            pack = open_checked(source.packed())
            return pack.converted(conversion) if conversion.levels else pack
        return cached_pack(source, conversion, skip_broken, check_before_packing)

    sets = [ImageSet.of(opened(source)) for source in sources]
    for source, one in zip(sources, sets, strict=True):
        if not is_read_ahead(source):
            announce(source.title, one.labels, one.class_names, one.concept_names)
    images = ImageSet.joined(sets)
    for note in images.notes:
        log.warning("%s", note)
    return with_table(images, table) if table else images


def pack(
    spec: Specs,
    out: Path,
    *,
    root: Path | None = None,
    concepts: Path | None = None,
    skip_broken: bool = False,
    max_side: int | None = None,
    shard_size: int = 2000,
    workers: int | None = None,
    layout: Layout = AUTOMATIC,
    conversion: Conversion = USUAL,
) -> ImageSet:
    """Packs one or several sources into the folder `out`. Run again, it resumes or mends."""
    from data_shards.packing import PackOptions, check_destination, write_pack  # webdataset imports torch

    check_destination(out := Path(out))
    sources, table = _read(spec, root, concepts, layout)
    listing = Listing.joined([source.read() if is_read_ahead(source) else read_aloud(source) for source in sources])
    if table:
        listing = replace(listing, concepts=table.join(listing.full_names(), listing.labels, listing.class_names))
    write_pack(listing, out, PackOptions(max_side, skip_broken, shard_size, workers, conversion=conversion))
    return ImageSet.of(open_checked(out))


def _read(
    spec: Specs, root: Path | None, concepts: Path | None, layout: Layout
) -> tuple[list[Source], ConceptTable | None]:
    sources = resolve_all(spec, root, layout)
    check_layout(layout, sources, concepts)
    return list(map(read_ahead, sources)), read_concept_table(Path(concepts), layout) if concepts else None


def with_table(images: ImageSet, table: ConceptTable, source: ImageSet | None = None) -> ImageSet:
    """The images with the table's concepts in place of their own. A row of a `source` image serves no namesake."""
    if source is not None and not np.isin(images.content_ids, source.content_ids).all():
        table = table.without_rows_of(_full_names(source))
    found = table.join(_full_names(images), images.labels, images.class_names)
    return replace(images, concepts=found.values, concept_names=found.names, concept_groups=found.groups)


def _full_names(images: ImageSet) -> Iterable[tuple[str, str]]:
    for pack, row in map(images.locate, range(len(images))):
        yield pack.manifest.origin, pack.name(row)
