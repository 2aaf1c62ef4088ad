"""The stored format: a folder for each backbone and view, holding safetensors chunks that any run may add to.

A chunk appears by an atomic rename and is named after its own checksum, so writers need no lock, a kill loses only
the chunk under way, and a damaged chunk is noticed and computed again.
"""

import dataclasses
import hashlib
import json
import logging
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from data_shards import ImageSet, View
from data_shards.storage import cache_folder, checksum, unwritable, written_atomically
from trainer.models.backbones import Backbone
from trainer.models.text_encoder import TextEncoder
from trainer.progress import progress

FORMAT, VERSION = "conceptshift-features", 1
_TEXTS_IN_A_CHUNK = 32
_log = logging.getLogger(__name__)


def image_keys(images: ImageSet) -> np.ndarray:
    """int64 [N]: each image's content, and its size, which packing may have reduced."""
    width, height = images.sizes.astype(np.uint64).T
    return (images.content_ids + (width << np.uint64(32) | height) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


class FeatureStore:
    def __init__(self, network: Backbone | TextEncoder, view: View | None = None) -> None:
        self.width = network.width
        self.folder = cache_folder() / "features" / f"v{VERSION}-{_fingerprint(network, view)}"

    def read(self, keys: np.ndarray, only_float32: bool = False) -> tuple[Tensor, np.ndarray]:
        """float32 [N, width] for these sorted, distinct keys, and which rows were found."""
        features, found = torch.empty(len(keys), self.width), np.zeros(len(keys), bool)
        for rows, places, values in self._matches(keys, found, only_float32):
            features[places], found[places] = values[rows], True
        return features, found

    def _matches(
        self, keys: np.ndarray, found: np.ndarray, only_float32: bool
    ) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """For each chunk with wanted rows: those rows, their places among `keys`, and its memory-mapped features."""
        # Float32 chunks come first, so that they win where an image has been computed twice.
        files = sorted(self.folder.glob("*.safetensors"), key=lambda file: (not file.name.startswith("fp32"), file))
        for file in files if len(keys) else ():
            if found.all() or (only_float32 and not file.name.startswith("fp32")):
                return
            try:
                with safe_open(file, "pt") as chunk:
                    own = chunk.get_tensor("keys").numpy()
                    places = np.searchsorted(keys, own).clip(max=len(keys) - 1)
                    rows = np.flatnonzero((keys[places] == own) & ~found[places])
                    if not len(rows):
                        continue
                    if not file.stem.endswith(checksum(file)[:32]):
                        raise ValueError("it does not match its checksum")
                    values = chunk.get_tensor("features")
            except Exception as error:  # safetensors has errors of its own
                _log.warning("%s is damaged (%s). Its images go through the backbone again.", file, error)
                file.unlink(missing_ok=True)
                continue
            yield rows, places[rows], values

    def add(self, keys: np.ndarray, features: Tensor, precision: str) -> None:
        """`precision` is that of the backbone's arithmetic. Features are stored as float32."""
        tensors = {"keys": torch.from_numpy(keys).contiguous(), "features": features.float().cpu().contiguous()}
        content = save(tensors, {"format": f"{FORMAT} {VERSION}"})
        own = self.folder / f"{secrets.token_hex(8)}.unnamed"  # another run may be writing the same chunk
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with written_atomically(own) as file:
                file.write(content)
            own.replace(self.folder / f"{precision}-{hashlib.sha256(content).hexdigest()[:32]}.safetensors")
        except OSError as error:
            raise unwritable(self.folder, error) from None


def embed_texts(encoder: TextEncoder, texts: Sequence[str]) -> Tensor:
    """[N, E] of length 1, on the host. They are stored too, since a text costs a third of an image."""
    distinct = sorted(set(texts), key=_text_key)
    keys, store = np.array(list(map(_text_key, distinct)), np.int64), FeatureStore(encoder)
    values, found = store.read(keys)
    missing = np.flatnonzero(~found)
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
    described = [view and dataclasses.asdict(view), network.description()]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for name, tensor in network.state_dict().items():
        if not name.startswith("whitening."):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:24]
