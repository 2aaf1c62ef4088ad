"""Finds the folder that a path, or a name on the Hugging Face Hub, stands for."""

import os
import re
import shutil
from pathlib import Path

from data_shards import DataError
from data_shards.sources.hub import HubName, is_hub_name
from data_shards.storage import cache_folder, make_once
from trainer.errors import InputError
from trainer.plumbing.files import atomic, explaining_failure
from trainer.storage.model import DESCRIPTION

MODEL_FILES = ["*.json", "*.safetensors"]


def local_folder(path: str | os.PathLike[str]) -> Path:
    if not is_hub_name(name := os.fspath(path)):
        local = Path(name).expanduser()
        if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not local.parent.exists():
            raise InputError(
                f"{name} does not exist. Give the folder of a finished run, or hf:{name} for a model on the Hub."
            )
        return local
    try:
        hub = HubName.of(name)
        if not (hub.fetch("model", [DESCRIPTION]) / DESCRIPTION).is_file():  # before another kind's gigabytes
            raise InputError(f"{name} is not a conceptshift model: it has no {DESCRIPTION}.")
        return _own_copy(hub.fetch("model", MODEL_FILES), hub.repo)
    except DataError as error:
        raise InputError(str(error)) from error


def _own_copy(snapshot: Path, repo: str) -> Path:
    """Naming a concept or an audit writes into a model's folder, and must not change Hugging Face's cache."""
    folder = cache_folder() / "models" / f"{repo.replace('/', '--')}-{snapshot.name}"

    def copy() -> None:
        with explaining_failure(folder), atomic(folder) as partial:
            shutil.copytree(snapshot, partial, copy_function=shutil.copyfile)

    make_once(folder, Path.is_dir, copy)
    return folder
