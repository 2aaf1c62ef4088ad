"""Writes one shard: the tar, its DALI index, and a receipt from which an interrupted pack resumes."""

import hashlib
import json
import tarfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors
from webdataset import TarWriter

from data_shards.image_files import BrokenImageError, to_stored
from data_shards.manifest import Shard, write_arrays
from data_shards.sources.listing import Listing, load, request_from_disk
from data_shards.storage import checksum, written_atomically

_DALI_INDEX_VERSION = "v1.2"


@dataclass(frozen=True)
class Receipt:
    """What went into a shard."""

    shard: Shard
    samples: np.ndarray
    """int64 [count, 5]: place in the shard's plan, offset and length in the tar, width, height."""
    broken: dict[int, str]
    """Why the image at a place in the shard's plan was left out."""


@dataclass(frozen=True)
class ShardPlan:
    """Which rows of a listing go into one shard."""

    listing: Listing
    number: int
    rows: np.ndarray
    content_ids: np.ndarray
    max_side: int | None

    def digest(self) -> str:
        """Changes with anything that would change the shard's bytes."""
        listing = self.listing
        names = [listing.names[row] for row in self.rows.tolist()]
        digest = hashlib.sha256(json.dumps([self.number, self.max_side, names]).encode())
        for array in (self.content_ids, listing.labels[self.rows], listing.concepts.values[self.rows]):
            digest.update(array.tobytes())
        return digest.hexdigest()


def write_shard(plan: ShardPlan, folder: Path, receipts: Path) -> Receipt:
    """Writes a shard, unless an earlier attempt finished the very same one."""
    tar = folder / f"shard-{plan.number:05d}.tar"
    receipt_file, digest = receipts / f"{tar.stem}.safetensors", plan.digest()
    if receipt := _earlier_receipt(receipt_file, digest, tar):
        return receipt
    receipt_file.unlink(missing_ok=True)
    samples, index, broken = _write_tar(plan, tar)
    with written_atomically(tar.with_suffix(".idx")) as file:
        file.write("\n".join([f"{_DALI_INDEX_VERSION} {len(index)}", *index, ""]).encode())
    shard = Shard(tar.name, len(index), tar.stat().st_size, checksum(tar), checksum(tar.with_suffix(".idx")))
    record = {"digest": digest, "shard": json.dumps(asdict(shard)), "broken": json.dumps(list(broken.items()))}
    write_arrays(receipt_file, {"samples": samples}, record)
    return Receipt(shard, samples, broken)


def _earlier_receipt(path: Path, digest: str, tar: Path) -> Receipt | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record, samples = file.metadata(), file.get_tensor("samples")
        shard = Shard(**json.loads(record["shard"]))
        if record["digest"] == digest and tar.stat().st_size == shard.bytes and tar.with_suffix(".idx").exists():
            return Receipt(shard, samples, dict(json.loads(record["broken"])))
    except (OSError, safetensors.SafetensorError):
        pass
    return None


def _write_tar(plan: ShardPlan, tar: Path) -> tuple[np.ndarray, list[str], dict[int, str]]:
    samples: list[Sequence[int]] = []
    index, broken, position = [], {}, 0
    request_from_disk(plan.listing.images[row] for row in plan.rows.tolist())
    with written_atomically(tar) as file, TarWriter(file, encoder=False, mtime=0, compress=False) as writer:
        for place, row in enumerate(plan.rows.tolist()):
            try:
                image = to_stored(load(plan.listing.images[row]), plan.max_side)
            except BrokenImageError as error:
                broken[place] = str(error)
                continue
            # Short, dot-free and unique in the whole set, as every WebDataset reader needs.
            key = f"{plan.number:05d}_{place:05d}"
            members = {image.extension: image.data, **_annotations(plan.listing, row)}
            writer.write({"__key__": key, **members})
            entries = []
            for extension, data in sorted(members.items()):  # the writer's own order
                position += tarfile.BLOCKSIZE
                entries.append(f"{extension} {position} {len(data)} {key}.{extension}")
                if extension == image.extension:
                    samples.append((place, position, len(data), image.width, image.height))
                position += len(data) + -len(data) % tarfile.BLOCKSIZE
            index.append(" ".join(entries))
    return np.array(samples, np.int64).reshape(-1, 5), index, broken


def _annotations(listing: Listing, row: int) -> dict[str, bytes]:
    """The members beside the image, for other programs; our loaders read the same facts from the sample index."""
    details: dict[str, object] = {"name": listing.names[row]}
    if listing.concepts.names:
        details["concepts"] = listing.concepts.values[row].tolist()
    members = {"json": json.dumps(details, separators=(",", ":")).encode()}
    if listing.class_names:
        members["cls"] = str(listing.labels[row]).encode()
    return members
