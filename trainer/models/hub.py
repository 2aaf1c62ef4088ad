"""Finds a published model's files. Those in the cache are used without asking the network."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

MODEL_FILES = ("config.json", "*processor_config.json", "model*.safetensors", "model.safetensors.index.json")
_UNUSED_PARTS = ("pooler.dense", "mask_token", "num_batches_tracked")
_T = TypeVar("_T")


def cached_file(name: str, file: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, file)
    return Path(found) if isinstance(found, str) else None


def load_published(name: str, files: Sequence[str], load: Callable[[Path], _T]) -> _T:
    """Calls `load` with a folder: `name` itself, or the cache's. Only if that lacks something are `files` fetched.

    Given a name, transformers would ask the hub every time, and take silence to mean that a file does not exist.
    """
    from huggingface_hub import snapshot_download

    if (folder := Path(name).expanduser()).is_dir():
        return load(folder)
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise FileNotFoundError("there is no such folder")
    if config := cached_file(name, "config.json"):
        with contextlib.suppress(OSError):
            return load(config.parent)
    try:
        fetched = snapshot_download(name, allow_patterns=list(files))
    except Exception as error:  # the hub's client lets its HTTP library's errors out
        raise OSError(str(error)) from error
    return load(Path(str(fetched)))


def read_config(folder: Path) -> Any:
    import transformers

    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def whole_model(folder: Path) -> Any:
    """Refuses a file that lacks weights, where transformers would leave them random."""
    import transformers
    from safetensors import SafetensorError

    try:
        net, found = transformers.AutoModel.from_pretrained(
            folder, use_safetensors=True, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"its weights in {folder} are damaged or do not fit its config.json: {error}") from error
    if missing := sorted(key for key in found["missing_keys"] if not any(part in key for part in _UNUSED_PARTS)):
        raise ValueError(f"its weights lack {missing[0]}")
    return net


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Published configurations draw warnings about parts that are never used here."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def how_to_get(name: str, setting: str = "backbone") -> str:
    if Path(name).expanduser().is_dir():
        return "The folder needs config.json, preprocessor_config.json and model.safetensors."
    if name.startswith(("/", ".", "~")):
        return "Check the path."
    folder = name.rpartition("/")[2]
    return (
        f"Check the name and the connection. Without a network, run `hf download {name} --local-dir {folder}` "
        f"on a machine that has one, copy the folder {folder} here, and add --{setting} {folder}."
    )
