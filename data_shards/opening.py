"""From what the user names to an ImageSet, packing into the cache on the way if need be."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from data_shards.damage import is_sound, open_checked
from data_shards.errors import HOW_TO_SKIP, DataError, log
from data_shards.image_set import ImageSet
from data_shards.layout import AUTOMATIC, Layout
from data_shards.manifest import REJECTED_FILE, VERSION, Manifest, PackedSet
from data_shards.reading import Specs, announce, check_layout, is_read_ahead, read_ahead, read_aloud, resolve_all
from data_shards.sources.concept_table import ConceptTable, read_concept_table
from data_shards.sources.listing import Listing, Source
from data_shards.storage import cache_folder, make_once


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
) -> ImageSet:
    """Opens packed shards, or anything that `pack` reads, which is then packed once into the cache.

    Several specs are several domains, joined by class and concept name. `concepts` replaces the sets' own.
    """
    return open_sources(*_read(spec, root, concepts, layout), skip_broken)


def open_sources(sources: Sequence[Source], table: ConceptTable | None, skip_broken: bool) -> ImageSet:
    """The second half of `open_images`, for a caller that reads all its sets before it packs any."""

    def check_before_packing(listing: Listing) -> None:
        if table and len(sources) == 1:
            table.join(listing.full_names(), listing.labels, listing.class_names, quiet=True)

    def opened(source: Source) -> PackedSet:
        if source.packed:
            return open_checked(source.packed())
        return PackedSet(_cached(source, skip_broken, check_before_packing))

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
) -> ImageSet:
    """Packs one or several sources into the folder `out`. Run again, it resumes or mends."""
    from data_shards.packing import PackOptions, check_destination, write_pack  # webdataset imports torch

    check_destination(out := Path(out))
    sources, table = _read(spec, root, concepts, layout)
    listing = Listing.joined([source.read() if is_read_ahead(source) else read_aloud(source) for source in sources])
    if table:
        listing = replace(listing, concepts=table.join(listing.full_names(), listing.labels, listing.class_names))
    write_pack(listing, out, PackOptions(max_side, skip_broken, shard_size, workers))
    return ImageSet.of(open_checked(out))


def _read(
    spec: Specs, root: Path | None, concepts: Path | None, layout: Layout
) -> tuple[list[Source], ConceptTable | None]:
    sources = resolve_all(spec, root, layout)
    check_layout(layout, sources, concepts)
    return list(map(read_ahead, sources)), read_concept_table(Path(concepts), layout) if concepts else None


def _cached(source: Source, skip_broken: bool, check: Callable[[Listing], None]) -> Path:
    """The source's shards in the cache. The folder's name changes whenever the source or the format does."""
    read = cache(source.read)
    state = _file_states(source.files()) if source.files else _listing_state(read())
    key = hashlib.sha256(json.dumps([VERSION, source.identity, state]).encode()).hexdigest()[:20]
    label = re.sub(r"[^A-Za-z0-9]+", "-", source.identity)[-40:].strip("-")
    folder = cache_folder() / "packed" / f"{label}-{key}"

    def write() -> None:
        from data_shards.packing import PackOptions, write_pack  # webdataset imports torch

        check(read())
        log.info("Packing %s images of %s into %s", f"{len(read().names):,}", read().origin, folder)
        write_pack(read(), folder, PackOptions(skip_broken=skip_broken, overwrite=True))

    if make_once(folder, is_sound, write):
        return folder
    if skipped := Manifest.read(folder).skipped:
        problem = f"{skipped:,} images are missing or broken; all are listed in {folder / REJECTED_FILE}."
        if not skip_broken:
            raise DataError(f"{problem} {HOW_TO_SKIP}")
        log.warning("%s They are skipped.", problem)
    return folder


def _file_states(paths: Iterable[Path | str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files costs more than the call
            digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}\n".encode())
        except (OSError, ValueError):
            digest.update(b"missing\n")
    return digest.hexdigest()


def _listing_state(listing: Listing) -> str:
    concepts = listing.concepts
    files = _file_states(image for image in listing.images if isinstance(image, str))
    digest = hashlib.sha256(
        json.dumps([files, listing.names, listing.class_names, concepts.names, concepts.groups]).encode()
    )
    digest.update(listing.labels.tobytes() + concepts.values.tobytes())
    return digest.hexdigest()


def with_table(images: ImageSet, table: ConceptTable) -> ImageSet:
    """The images with the table's concepts in place of their own."""

    def full_names() -> Iterable[tuple[str, str]]:
        for pack, row in map(images.locate, range(len(images))):
            yield pack.manifest.origin, pack.name(row)

    found = table.join(full_names(), images.labels, images.class_names)
    return replace(images, concepts=found.values, concept_names=found.names, concept_groups=found.groups)
