"""The stored format: a folder for each backbone and view, holding safetensors chunks that any run may add to.

A chunk appears by an atomic rename and is named after its own checksum, so writers need no lock, a kill loses only
the chunk under way, and a damaged chunk is noticed and computed again.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import secrets
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from data_shards import ImageSet, View
from data_shards.progress import progress
from data_shards.storage import cache_folder, checksum, unwritable, written_atomically
from trainer.errors import TrainingError
from trainer.models.backbones import Backbone
from trainer.models.text_encoder import TextEncoder

FORMAT, VERSION = "conceptshift-features", 1
"""A chunk that also holds regions has version 2, and lies in a folder that only their readers look in."""
_TEXTS_IN_A_CHUNK = 32
_log = logging.getLogger(__name__)


def image_keys(images: ImageSet) -> np.ndarray:
    """int64 [N]: each image's content, and its size, which packing may have reduced."""
    width, height = images.sizes.astype(np.uint64).T
    return (images.content_ids + (width << np.uint64(32) | height) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


class Places:
    """Where some keys' features lie. It holds no features, and keeps no file open."""

    def __init__(self, count: int, width: int) -> None:
        self.width = width
        self.files: list[Path] = []
        self.chunks, self.rows = np.full(count, -1, np.int32), np.zeros(count, np.int32)

    @property
    def found(self) -> np.ndarray:
        return self.chunks >= 0

    def read(self, places: np.ndarray) -> Tensor:
        """float32 [N, width] for the keys at these places."""
        features, order = np.empty((len(places), self.width), np.float32), np.argsort(self.chunks[places])
        numbers, starts = np.unique(self.chunks[places[order]], return_index=True)
        for number, own in zip(numbers.tolist(), np.split(order, starts[1:]), strict=False):
            try:
                if number < 0:
                    raise FileNotFoundError("a chunk is missing")
                with safe_open(self.files[number], "pt") as chunk:  # mapped, so only these rows are read
                    parts = (chunk.get_tensor(name).numpy() for name in sorted({*chunk.keys()} - {"keys"}))
                    features[own] = np.hstack([part[self.rows[places[own]]] for part in parts])
            except FileNotFoundError as error:
                raise TrainingError(f"Stored features vanished during the run ({error}). Run it again.") from None
        return torch.from_numpy(features)


class FeatureStore:
    def __init__(self, network: Backbone | TextEncoder, view: View | None = None) -> None:
        self._halved = network.regions_width if isinstance(network, Backbone) else 0
        self.width = network.width + self._halved
        self.folder = cache_folder() / "features" / f"v{VERSION}-{_fingerprint(network, view)}"

    def find(self, keys: np.ndarray, only_float32: bool = False, verify: bool = False) -> Places:
        """Looks for these sorted, distinct keys. With `verify`, chunks that fail their checksum are removed."""
        places, left = Places(len(keys), self.width), len(keys)
        # Float32 chunks come first, so that they win where an image has been computed twice.
        files = sorted(self.folder.glob("*.safetensors"), key=lambda file: (not file.name.startswith("fp32"), file))
        for file in files:
            if not left or (only_float32 and not file.name.startswith("fp32")):
                break
            with contextlib.suppress(FileNotFoundError):  # another run has found it damaged
                own = _keys_in(file)
                at = np.searchsorted(keys, own).clip(max=len(keys) - 1)
                rows = np.flatnonzero((keys[at] == own) & (places.chunks[at] < 0))
                if len(rows) and not (verify and _remove_if_damaged(file)):
                    places.chunks[at[rows]], places.rows[at[rows]] = len(places.files), rows
                    places.files.append(file)
                    left -= len(np.unique(at[rows]))
        return places

    def add(self, keys: np.ndarray, features: Tensor, precision: str) -> None:
        """`precision` is that of the backbone's arithmetic. Features are stored as float32, and regions as float16."""
        whole, regions = features.cpu().tensor_split([self.width - self._halved], 1)
        tensors = {"keys": torch.from_numpy(keys), "features": whole.float()}
        tensors |= {"regions": regions.half()} if self._halved else {}
        contiguous = {name: own.contiguous() for name, own in tensors.items()}
        content = save(contiguous, {"format": f"{FORMAT} {VERSION + bool(self._halved)}"})
        own = self.folder / f"{secrets.token_hex(8)}.unnamed"  # another run may be writing the same chunk
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with written_atomically(own) as file:
                file.write(content)
            own.replace(self.folder / f"{precision}-{hashlib.sha256(content).hexdigest()[:32]}.safetensors")
        except OSError as error:
            raise unwritable(self.folder, error) from None


def _keys_in(file: Path) -> np.ndarray:
    try:
        with safe_open(file, "np") as chunk:
            return chunk.get_tensor("keys")
    except SafetensorError:
        if _remove_if_damaged(file):
            return np.empty(0, np.int64)
        raise


def _remove_if_damaged(file: Path) -> bool:
    """Only a checksum proves damage. A failure to read may be the machine's, and costs no chunk."""
    if file.stem.endswith(checksum(file)[:32]):
        return False
    _log.warning("%s is damaged. Its images go through the backbone again.", file)
    file.unlink(missing_ok=True)
    return True


def embed_texts(encoder: TextEncoder, texts: Sequence[str]) -> Tensor:
    """[N, E] of length 1, on the host. They are stored too, since a text costs a third of an image."""
    distinct = sorted(set(texts), key=_text_key)
    keys, store = np.array(list(map(_text_key, distinct)), np.int64), FeatureStore(encoder)
    places, values = store.find(keys, verify=True), torch.empty(len(keys), store.width)
    values[places.found] = places.read(np.flatnonzero(places.found))
    missing = np.flatnonzero(~places.found)
    with progress("reading phrases", len(missing)) as advance:
        for start in range(0, len(missing), _TEXTS_IN_A_CHUNK):
            rows = missing[start : start + _TEXTS_IN_A_CHUNK]
            values[rows] = encoder([distinct[row] for row in rows]).cpu()
            store.add(keys[rows], values[rows], "fp32")
            advance(len(rows))
    return values[np.searchsorted(keys, list(map(_text_key, texts)))]


def _text_key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:8], signed=True)


def _fingerprint(network: Backbone | TextEncoder, view: View | None) -> str:
    described: list[object] = [view and dataclasses.asdict(view), network.description()]
    described += ["regions"] * bool(isinstance(network, Backbone) and network.finder)
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for name, tensor in network.state_dict().items():
        if not name.startswith("whitening."):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:24]
