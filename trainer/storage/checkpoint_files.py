"""Finds checkpoints and checks them, without reading their tensors or changing anything."""

import json
from pathlib import Path
from typing import Any

from data_shards.storage import checksum
from trainer.errors import InputError
from trainer.plumbing.files import json_digest

FORMAT_VERSION = 1
STATE = "state.json"
WEIGHTS, OPTIMIZER, SELECTED = "weights.safetensors", "optimizer.safetensors", "selected.safetensors"


class DamagedCheckpoint(Exception):
    """Its text is the cause."""


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def checkpoints_in(folder: Path) -> list[Path]:
    """The run's own, oldest first. A copy under another name or number is somebody's, and is left alone."""
    return sorted(filter(_is_the_runs, folder.glob("step-*")), key=step_of)


def _is_the_runs(path: Path) -> bool:
    if not path.name.removeprefix("step-").isdecimal() or path.name != checkpoint_name(step_of(path)):
        return False
    try:
        state = checked_state(path, files=())
    except DamagedCheckpoint:
        return True
    return state["step"] == step_of(path)


def checked_state(path: Path, files: tuple[str, ...] = (WEIGHTS, OPTIMIZER, SELECTED)) -> dict[str, Any]:
    """The content of state.json, once it and `files` have matched their checksums."""
    try:
        state = json.loads((path / STATE).read_bytes())
        if state["version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format version {state['version']}. Upgrade conceptshift to open it.")
        if state.pop("own_sha256") != json_digest(state):
            raise DamagedCheckpoint(f"{STATE} does not match its checksum")
        for name in files:
            if checksum(path / name) != state["sha256"][name]:
                raise DamagedCheckpoint(f"{name} does not match its checksum")
    except (FileNotFoundError, NotADirectoryError) as error:
        raise DamagedCheckpoint(f"{Path(error.filename).name} is missing") from None
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{STATE} cannot be read") from None
    return state


def newest_notes(run_dir: Path) -> dict[str, Any]:
    """The notes of the newest checkpoint whose state.json is whole, or none."""
    for path in reversed(checkpoints_in(run_dir / "checkpoints")):
        try:
            return checked_state(path, files=())["notes"]
        except DamagedCheckpoint:
            continue
    return {}
