"""Writes one shard: the tar, its DALI index, and a receipt from which an interrupted pack resumes."""

import hashlib
import json
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import safetensors
from webdataset import TarWriter

from data_shards.conversion import USUAL, Conversion
from data_shards.errors import BrokenImageError, DataError
from data_shards.image_files import to_stored
from data_shards.manifest import VERSION, Shard, damaged_files, write_arrays
from data_shards.sources.listing import Listing, load, request_from_disk
from data_shards.storage import checksum, written_atomically

_DALI_INDEX_VERSION = "v1.2"


@dataclass(frozen=True)
class Receipt:
    """What went into a shard."""

    shard: Shard
    samples: np.ndarray
    """int64 [count, 7]: place in the shard's plan, offset and length in the tar, width, height, CRC-32, traits."""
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
    conversion: Conversion

    @property
    def file(self) -> str:
        return f"shard-{self.number:05d}.tar"

    def digest(self) -> str:
        """Changes with anything that would change the shard's bytes."""
        listing = self.listing
        names = [listing.names[row] for row in self.rows.tolist()]
        conversion = [] if self.conversion == USUAL else [asdict(self.conversion)]
        digest = hashlib.sha256(json.dumps([self.number, self.max_side, names, *conversion]).encode())
        for array in (self.content_ids, listing.labels[self.rows], listing.concepts.values[self.rows]):
            digest.update(array.tobytes())
        return digest.hexdigest()


def write_shard(plan: ShardPlan, folder: Path, receipts: Path) -> Receipt:
    """Writes a shard, unless an earlier attempt finished the very same one."""
    tar = folder / plan.file
    receipt_file, digest = receipts / f"{tar.stem}.safetensors", f"{VERSION} {plan.digest()}"
    if receipt := _earlier_receipt(receipt_file, digest, folder):
        return receipt
    with written_atomically(tar) as file:
        samples, index, broken = _write_tar(plan, file)
        file.flush()
        size, sha256 = file.tell(), checksum(Path(file.name))  # under its final name it could be another packer's
    lines = "\n".join([f"{_DALI_INDEX_VERSION} {len(index)}", *index, ""]).encode()
    with written_atomically(tar.with_suffix(".idx")) as file:
        file.write(lines)
    shard = Shard(tar.name, len(index), size, sha256, hashlib.sha256(lines).hexdigest())
    record = {"digest": digest, "shard": json.dumps(asdict(shard)), "broken": json.dumps(list(broken.items()))}
    write_arrays(receipt_file, {"samples": samples}, record)
    return Receipt(shard, samples, broken)


def _earlier_receipt(path: Path, digest: str, folder: Path) -> Receipt | None:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            record, samples = file.metadata(), file.get_tensor("samples")
        shard = Shard(**json.loads(record["shard"]))
        if record["digest"] == digest and not damaged_files(folder, [shard]):
            return Receipt(shard, samples, dict(json.loads(record["broken"])))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        pass
    return None


def _write_tar(plan: ShardPlan, file: BinaryIO) -> tuple[np.ndarray, list[str], dict[int, str]]:
    samples: list[Sequence[int]] = []
    index, broken, position = [], {}, 0
    request_from_disk(plan.listing.images[row] for row in plan.rows.tolist())
    with TarWriter(file, encoder=False, mtime=0, compress=False) as writer:
        for place, row in enumerate(plan.rows.tolist()):
            try:
                image = to_stored(load(plan.listing.images[row]), plan.max_side, plan.conversion)
            except BrokenImageError as error:
                broken[place] = str(error)
                continue
            except DataError as error:
                raise type(error)(f"{plan.listing.names[row]}: {error}") from None
            # Short, dot-free and unique in the whole set, as every WebDataset reader needs.
            key = f"{plan.number:05d}_{place:05d}"
            members = {image.extension: image.data, **_annotations(plan.listing, row)}
            writer.write({"__key__": key, **members})
            entries, image_facts = [], (image.width, image.height, zlib.crc32(image.data), image.traits)
            for extension, data in sorted(members.items()):  # the writer's own order
                position += tarfile.BLOCKSIZE
                entries.append(f"{extension} {position} {len(data)} {key}.{extension}")
                if extension == image.extension:
                    samples.append((place, position, len(data), *image_facts))
                position += len(data) + -len(data) % tarfile.BLOCKSIZE
            index.append(" ".join(entries))
    return np.array(samples, np.int64).reshape(-1, 7), index, broken


def _annotations(listing: Listing, row: int) -> dict[str, bytes]:
    """The members beside the image, for other programs; our loaders read the same facts from the sample index."""
    details: dict[str, object] = {"name": listing.names[row]}
    if listing.concepts.names:
        details["concepts"] = listing.concepts.values[row].tolist()
    members = {"json": json.dumps(details, separators=(",", ":")).encode()}
    if listing.class_names:
        members["cls"] = str(listing.labels[row]).encode()
    return members
