"""Turns a listing of images into a folder of shards: in parallel, resumably, and whole or not at all."""

import hashlib
import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from data_shards.atomic_files import PARTIAL_NAME
from data_shards.conversion import BANDS_FLAG, LEVELS_FLAG, USUAL, Conversion, Trait, in_figures
from data_shards.errors import HOW_TO_SKIP, BrokenImageError, DataError, log, plain, some_of
from data_shards.file_search import is_litter
from data_shards.grey_levels import Span
from data_shards.image_files import measure
from data_shards.manifest import (
    DAMAGE_MARK,
    MANIFEST_FILE,
    REJECTED_FILE,
    SAMPLES_FILE,
    Manifest,
    is_packed,
    marks,
    write_arrays,
)
from data_shards.mending import check_same_set, sound_shards
from data_shards.processes import map_in_order, usable_cores
from data_shards.progress import progress
from data_shards.shard_writer import Receipt, ShardPlan, write_shard
from data_shards.sources.copies import content_id
from data_shards.sources.listing import Listing, load, request_from_disk
from data_shards.storage import RECEIPTS_FOLDER, checksum, locked, unwritable, written_atomically

SHARD_BYTES = 128 * 2**20
_LOCK = ".lock"
_OWN_FILE = re.compile(r"(shard-\d+\.(tar|idx)|samples\.safetensors|rejected\.txt|manifest\.json)(\.partial)?")
_SURVEY_CHUNK = 2000
_PROBLEMS_SHOWN = 20
_LARGE_SIDE = 1024


@dataclass(frozen=True)
class PackOptions:
    """How to pack."""

    max_side: int | None = None
    skip_broken: bool = False
    shard_size: int = 2000
    workers: int | None = None
    overwrite: bool = False
    """Whatever the folder holds may go, as in the cache."""
    conversion: Conversion = USUAL
    measure: bool = True
    """Whether deep images without given levels get those of the whole set, or each its own."""


def write_pack(listing: Listing, folder: Path, options: PackOptions) -> None:
    """Packs into a new folder, finishes what an earlier call began there, or mends what it wrote."""
    if not listing.names:
        raise DataError(f"{listing.origin} has no images. Check the path and the part after its colon.")
    if not options.overwrite:
        check_destination(folder)
    with locked(folder / _LOCK):
        try:
            _write(listing, folder, options)
        except OSError as error:
            raise unwritable(folder, error) from None


def check_destination(folder: Path) -> None:
    """Refuses a folder with files that `pack` did not write, so that none can be overwritten."""
    if folder.exists() and not folder.is_dir():
        raise DataError(f"{folder} is a file. Give a new or empty folder for the shards.")
    # Listed first, since another node's packer may begin at any moment.
    others = sorted(path.name for path in folder.iterdir() if not is_litter(path.name)) if folder.is_dir() else []
    has_lost_manifest = SAMPLES_FILE in others and all(map(_OWN_FILE.fullmatch, others))
    if others and not (has_lost_manifest or (folder / RECEIPTS_FOLDER).is_dir() or is_packed(folder)):
        raise DataError(f"{folder} already holds {some_of(others, 3)}. Give a new or empty folder for the shards.")


def _write(listing: Listing, folder: Path, options: PackOptions) -> None:
    content_ids, lengths, span, problems = _survey(listing, options)
    levels = span and (options.conversion.levels or (span.levels() if options.measure else None))
    options = replace(options, conversion=replace(options.conversion, levels=levels))
    content_ids = listing.identified(content_ids)
    plans = list(_plan_shards(listing, content_ids, lengths, options))
    facts = [listing.class_names, listing.concepts.names, listing.concepts.groups, [plan.digest() for plan in plans]]
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def check_folder() -> None:
        if not options.overwrite:
            check_same_set(folder, digest, content_ids, options.conversion)

    check_folder()
    kept, is_whole = sound_shards(folder, digest, plans)
    if not is_whole:
        if is_packed(folder):
            log.warning(
                "%s is damaged or in an older format; writing %d of its shards again", folder, len(plans) - len(kept)
            )
        try:
            (folder / RECEIPTS_FOLDER).mkdir(exist_ok=True)
            receipts = _write_shards(plans, kept, folder, options)
            check_folder()
            _finish(listing, plans, receipts, problems, digest, span, folder, options)
        except OSError:
            # Where locks are local to a node, another's packer may have finished first and cleared our files away.
            check_folder()
            if not sound_shards(folder, digest, plans)[1]:
                raise
    _clear_away(folder)


def _finish(
    listing: Listing,
    plans: Sequence[ShardPlan],
    receipts: Sequence[Receipt],
    problems: dict[int, str],
    digest: str,
    span: Span | None,
    folder: Path,
    options: PackOptions,
) -> None:
    """Writes the index of the samples and, last of all, the manifest."""
    for plan, receipt in zip(plans, receipts, strict=True):
        problems |= {int(plan.rows[place]): cause for place, cause in receipt.broken.items()}
    if problems:
        _report(problems, listing, folder, options.skip_broken)

    written = [(plan, receipt) for plan, receipt in zip(plans, receipts, strict=True) if receipt.shard.count]
    shards = [receipt.shard for _, receipt in written]
    keep = {Path(name).stem for name in (MANIFEST_FILE, SAMPLES_FILE, *(shard.file for shard in shards))}
    keep |= {Path(REJECTED_FILE).stem} if problems else set()
    for path in folder.iterdir():  # left by an attempt on an earlier state of the source
        if _OWN_FILE.fullmatch(path.name) and path.stem not in keep:
            path.unlink(missing_ok=True)
    columns = _sample_columns(listing, written, options.conversion)
    write_arrays(folder / SAMPLES_FILE, columns)
    if np.median(columns["size"].min(axis=1)) > _LARGE_SIDE:
        log.warning("The images of %s are large and slow to decode; pack --max-side 512 shrinks them", listing.origin)
    Manifest(
        count=sum(shard.count for shard in shards),
        class_names=list(listing.class_names),
        concept_names=list(listing.concepts.names),
        concept_groups=list(listing.concepts.groups),
        origin=listing.origin,
        notes=[*listing.notes, *_notes(listing.origin, columns["traits"], options.conversion)],
        skipped=len(problems),
        plan=digest,
        samples_sha256=checksum(folder / SAMPLES_FILE),
        shards=shards,
        bands=options.conversion.bands if (columns["traits"] & Trait.BANDED).any() else None,
        levels=options.conversion.levels,
        span=span,
    ).write(folder)


def _notes(origin: str, traits: np.ndarray, conversion: Conversion) -> Iterator[str]:
    if count := np.count_nonzero(traits & Trait.BAND_LEFT_OUT):
        yield (
            f"{origin}: {count:,} images have a band beyond their colours that is not transparency, such as near "
            f"infrared. It is left out; {BANDS_FLAG} chooses others."
        )
    if conversion.levels and (count := np.count_nonzero(traits & Trait.FLATTENED)):
        yield (
            f"{origin}: {count:,} images have only one tone on the scale of {in_figures(conversion.levels)}. If they "
            f"come from another instrument, make them a set of their own; {LEVELS_FLAG} sets another scale."
        )


def _clear_away(folder: Path) -> None:
    """Once the set is whole, no packer's unfinished files are of any use."""
    shutil.rmtree(folder / RECEIPTS_FOLDER, ignore_errors=True)
    for path in folder.iterdir():
        if path.name == DAMAGE_MARK or PARTIAL_NAME.fullmatch(path.name):
            with suppress(OSError):
                path.unlink()


def _worker_count(options: PackOptions, tasks: int) -> int:
    workers = min(tasks, usable_cores() if options.workers is None else options.workers)
    return workers if workers > 1 else 0


def _survey(listing: Listing, options: PackOptions) -> tuple[np.ndarray, np.ndarray, Span | None, dict[int, str]]:
    """Each image's content id and length in bytes, the deep ones' values, and why those of length 0 are unusable."""
    count = len(listing.names)

    def survey_chunk(start: int) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
        images = listing.images[start : start + chunk]
        found, spans, problems = np.zeros((len(images), 2), np.uint64), [], {}
        request_from_disk(images)
        for i, image in enumerate(images):
            try:
                content = load(image)
                if isinstance(content, bytes) and (span := measure(content, options.conversion.bands)):
                    spans.append(span)
            except BrokenImageError as error:
                problems[start + i] = str(error)
                continue
            except DataError as error:
                raise type(error)(f"{listing.names[start + i]}: {error}") from None
            data = content if isinstance(content, bytes) else content.tobytes()
            found[i] = content_id(data), len(data)
        return found, np.reshape(spans, (-1, 3)), problems

    chunk = min(_SURVEY_CHUNK, max(_SURVEY_CHUNK // 10, count // usable_cores()))
    starts = range(0, count, chunk)
    chunks, spans = [], []
    problems: dict[int, str] = {}
    results = map_in_order(survey_chunk, starts, _worker_count(options, len(starts)))
    with closing(results), progress("reading images", count) as advance:
        for found, measured, unread in results:
            chunks.append(found)
            spans.append(measured)
            problems |= unread
            advance(len(found))
    content_ids, lengths = np.concatenate(chunks).T
    return content_ids, lengths, Span.of_set(np.concatenate(spans)) if any(map(len, spans)) else None, problems


def _plan_shards(
    listing: Listing, content_ids: np.ndarray, lengths: np.ndarray, options: PackOptions
) -> Iterator[ShardPlan]:
    # Sorting by a hash of the content shuffles, and lets no label or folder name into the order.
    order = np.argsort(content_ids, kind="stable")
    order = order[lengths[order] > 0]
    ends = np.cumsum(lengths[order].astype(np.int64))
    start = number = 0
    while start < len(order):
        full = int(ends.searchsorted(ends[start] + SHARD_BYTES))
        rows = order[start : min(full, start + options.shard_size)]
        yield ShardPlan(listing, number, rows, content_ids[rows], options.max_side, options.conversion)
        start, number = start + len(rows), number + 1


def _write_shards(
    plans: Sequence[ShardPlan], kept: dict[int, Receipt], folder: Path, options: PackOptions
) -> list[Receipt]:
    def write(number: int) -> Receipt:
        return kept.get(number) or write_shard(plans[number], folder, folder / RECEIPTS_FOLDER)

    receipts = []
    results = map_in_order(write, range(len(plans)), _worker_count(options, len(plans) - len(kept)))
    with closing(results), progress("packing images", sum(len(plan.rows) for plan in plans)) as advance:
        for receipt in results:
            receipts.append(receipt)
            advance(receipt.shard.count + len(receipt.broken))
    return receipts


def _report(problems: dict[int, str], listing: Listing, folder: Path, skip: bool) -> None:
    """Lists every unusable image in a file, and stops unless they are to be skipped."""
    lines = [plain(f"{listing.names[row]}: {cause}") for row, cause in sorted(problems.items())]
    with written_atomically(folder / REJECTED_FILE) as file:
        file.write("\n".join([*lines, ""]).encode())
    needs_bands = all(BANDS_FLAG in cause for cause in problems.values())
    fault = "need a choice of bands or pages" if needs_bands else "are missing or broken"
    summary = f"{len(lines):,} of the {len(listing.names):,} images of {listing.origin} {fault}"
    by_class = Counter(listing.class_names[label] for label in listing.labels[list(problems)] if label >= 0)
    if by_class:
        counts = ", ".join(f"{plain(name)}: {count:,}" for name, count in by_class.most_common(8))
        summary += f" ({counts}{', ...' if len(by_class) > 8 else ''})"
    where = f"All are listed in {folder / REJECTED_FILE}."
    some_remain = len(lines) < len(listing.names)
    if skip and some_remain:
        log.warning("%s and were skipped. %s", summary, where)
        return
    shown = "".join(f"\n  {line}" for line in lines[:_PROBLEMS_SHOWN])
    mend = "Check where the images lie." if "missing" in problems.values() else "Mend them."
    mend = "For example: --bands 4,3,2" if needs_bands else mend
    raise DataError(f"{summary}:{shown}\n{where} {HOW_TO_SKIP if some_remain else mend}")


def _sample_columns(
    listing: Listing, written: Sequence[tuple[ShardPlan, Receipt]], conversion: Conversion
) -> dict[str, np.ndarray]:
    samples = np.concatenate([receipt.samples for _, receipt in written])
    rows = np.concatenate([plan.rows[receipt.samples[:, 0]] for plan, receipt in written])
    names = [listing.names[row].encode() for row in rows.tolist()]
    content_ids = np.concatenate([plan.content_ids[receipt.samples[:, 0]] for plan, receipt in written])
    is_marked = np.isin(content_ids, np.fromiter(listing.originals.values(), np.uint64))
    return {
        "label": listing.labels[rows].astype(np.int64),
        "concepts": listing.concepts.values[rows].astype(np.int8),
        "content_id": np.where(is_marked, content_ids, content_ids ^ marks(conversion, samples[:, 6])),
        "offset": samples[:, 1],
        "length": samples[:, 2].astype(np.int32),
        "size": samples[:, 3:5].astype(np.int32),
        "crc32": samples[:, 5].astype(np.uint32),
        "traits": samples[:, 6].astype(np.uint8),
        "name_length": np.array([len(name) for name in names], np.int32),
        "names": np.frombuffer(b"".join(names), np.uint8),
    }
