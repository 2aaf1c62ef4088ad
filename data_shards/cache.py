"""Packs sources into the cache: once for each state of their files, and with one rank looking for all."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path

from data_shards.conversion import Conversion, Trait
from data_shards.damage import is_sound
from data_shards.errors import HOW_TO_SKIP, DataError, log
from data_shards.manifest import REJECTED_FILE, VERSION, PackedSet
from data_shards.sources.listing import Listing, Source
from data_shards.storage import copy_of, make_once, remove_other_copies
from data_shards.turns import tell_other_ranks


def cached_pack(
    source: Source, conversion: Conversion, skip_broken: bool, check: Callable[[Listing], None]
) -> PackedSet:
    """The source's shards. `check` sees the listing before any packing."""
    read = cache(source.read)
    state = source.state or (_file_states(source.files()) if source.files else _listing_state(read()))
    if not source.state:
        tell_other_ranks(source.identity, state)
    label = re.sub(r"[^A-Za-z0-9]+", "-", source.identity)[-40:].strip("-")

    def packed(conversion: Conversion, measure: bool) -> PackedSet:
        what = json.dumps([source.identity, astuple(conversion), measure or bool(conversion.levels)])
        folder = copy_of("packed", what, f"{VERSION} {state}", label)

        def write() -> None:
            from data_shards.packing import PackOptions, write_pack  # webdataset imports torch

            check(read())
            log.info("Packing %s images of %s into %s", f"{len(read().names):,}", read().origin, folder)
            options = PackOptions(skip_broken=skip_broken, overwrite=True, conversion=conversion, measure=measure)
            write_pack(read(), folder, options)

        is_new, pack = make_once(folder, is_sound, write), PackedSet(folder)
        remove_other_copies(folder)
        if not is_new and (skipped := pack.manifest.skipped):
            problem = f"{skipped:,} images are missing or broken; all are listed in {folder / REJECTED_FILE}."
            if not skip_broken:
                raise DataError(f"{problem} {HOW_TO_SKIP}")
            log.warning("%s They are skipped.", problem)
        return pack

    pack = packed(conversion, measure=True)
    if pack.traits & (Trait.DEEP | Trait.BANDED):  # no other set can be asked for again, and a listing is large
        pack.pack_again = partial(packed, measure=False)
    return pack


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
