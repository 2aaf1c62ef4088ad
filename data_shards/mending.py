"""What `pack` may overwrite in its destination, and what it can keep of the set that is already there."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from data_shards.conversion import Conversion
from data_shards.errors import DamagedSetError, DataError, OtherSetError
from data_shards.manifest import SAMPLES_FILE, VERSION, Manifest, damaged_files, is_packed, marks, read_columns
from data_shards.shard_writer import Receipt, ShardPlan
from data_shards.storage import RECEIPTS_FOLDER


def check_same_set(folder: Path, digest: str, content_ids: np.ndarray, conversion: Conversion) -> None:
    """Refuses a folder that holds a set of other images, labels or options."""
    is_unfinished = (folder / RECEIPTS_FOLDER).is_dir() or not (folder / SAMPLES_FILE).exists()
    if is_unfinished and not is_packed(folder):
        return
    try:
        is_same = Manifest.read(folder).plan == digest
    except DamagedSetError:
        is_same = _holds_only(folder, content_ids, conversion)
    if not is_same:
        raise OtherSetError(f"{folder} already holds another packed set. Delete it, or give a new folder.")


def _holds_only(folder: Path, content_ids: np.ndarray, conversion: Conversion) -> bool:
    """Whether a set whose manifest is lost can be replaced with no image lost."""
    try:
        columns = safetensors.numpy.load_file(folder / SAMPLES_FILE)
        held = columns["content_id"] ^ marks(conversion, columns.get("traits", np.zeros(1, np.uint8)))
    except (OSError, safetensors.SafetensorError, KeyError):
        return False
    return bool(np.isin(held, content_ids).all())


def sound_shards(folder: Path, digest: str, plans: Sequence[ShardPlan]) -> tuple[dict[int, Receipt], bool]:
    """Reads every byte. Returns receipts for the shards that can stay, and whether the whole set can."""
    try:
        manifest = Manifest.read(folder)
        columns = read_columns(folder, manifest)
    except DataError:
        return {}, False
    if manifest.plan != digest or manifest.version != VERSION or not plans:
        return {}, False
    damaged = {Path(name).stem for name in damaged_files(folder, manifest.shards)}
    by_file = {plan.file: plan for plan in plans}
    receipts, end = {}, 0
    for shard in manifest.shards:
        rows, end = slice(end, end + shard.count), end + shard.count
        plan = by_file.get(shard.file)
        # A shard that left images out is written again, which finds out why it did.
        if plan and len(plan.rows) == shard.count and Path(shard.file).stem not in damaged:
            stored = [columns[name][rows] for name in ("offset", "length", "size", "crc32", "traits")]
            receipts[plan.number] = Receipt(shard, np.column_stack([np.arange(shard.count), *stored]), {})
    listing = plans[0].listing
    names = tuple(manifest.class_names), tuple(manifest.concept_names)
    return receipts, not damaged and names == (tuple(listing.class_names), tuple(listing.concepts.names))
