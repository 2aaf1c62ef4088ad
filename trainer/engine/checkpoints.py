"""Checkpoints: whole tensors in safetensors files, which any engine and world size can read."""

import json
import logging
import secrets
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_shards.storage import checksum
from trainer.config import Config
from trainer.engine.stepper import OptimizerState
from trainer.errors import InputError, TrainingError
from trainer.plumbing.files import atomic, json_digest, remove
from trainer.storage.checkpoint_files import (
    FORMAT_VERSION,
    OPTIMIZER,
    SELECTED,
    STATE,
    WEIGHTS,
    DamagedCheckpoint,
    checked_state,
    checkpoint_name,
    checkpoints_in,
)
from trainer.storage.run_lock import RunLock

_log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    step: int
    weights: dict[str, Tensor]
    """The method's parameters and buffers."""
    optimizer: OptimizerState
    selected_weights: dict[str, Tensor]
    """The best model so far, when a score chooses it."""
    notes: dict[str, Any]
    """Small state as JSON: the settings, the model's description, fingerprints, evaluations, the throughput."""


class Checkpoints:
    """The `checkpoints/` folder of a run. Only the first rank writes; it does so while training goes on."""

    def __init__(self, folder: Path, keep: int, before_writing: Callable[[], None] = lambda: None) -> None:
        self.folder, self.keep, self.before_writing = folder, keep, before_writing
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    @staticmethod
    def of_run(config: Config, lock: RunLock | None) -> "Checkpoints":
        """Nothing is written once another job has taken the folder over."""
        check = lock.check_still_held if lock else lambda: None
        return Checkpoints(Path(config.run_dir, "checkpoints"), config.keep_checkpoints, check)

    def all(self) -> list[Path]:
        """Oldest first."""
        return checkpoints_in(self.folder)

    def newest_whole(self) -> Path | None:
        """The checkpoint to resume from. Damaged ones after it are set aside, not deleted."""
        damaged = {}
        for path in reversed(self.all()):
            try:
                checked_state(path)
            except DamagedCheckpoint as damage:
                damaged[path] = str(damage)
                continue
            for bad, cause in damaged.items():
                _log.warning("%s is damaged (%s); resuming from %s.", bad, cause, path.name)
                remove(bad.with_name(f"damaged-{bad.name}"))
                bad.rename(bad.with_name(f"damaged-{bad.name}"))
            return path
        if damaged:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged ({next(iter(damaged.values()))}). "
                "Restore one from a copy, or choose another run_dir to start again."
            )
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        for name, tensor in (checkpoint.weights | checkpoint.optimizer.tensors).items():
            if not tensor.isfinite().all():
                raise TrainingError(f"{name} is not finite at step {checkpoint.step}. {self.advice()}")
        self.wait()
        self._writing = self._thread.submit(self._write, checkpoint)

    def advice(self) -> str:
        """What to tell a user whose run diverged."""
        self.wait()
        kept = f"The last good checkpoint is {self.all()[-1]}." if self.all() else "No checkpoint had been written."
        return f"{kept} Try a lower optim.lr or set optim.clip, in a new run_dir."

    def raise_if_failed(self) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, checkpoint: Checkpoint) -> None:
        path = self.folder / checkpoint_name(checkpoint.step)
        optimizer = dict(vars(checkpoint.optimizer))
        files = {
            WEIGHTS: checkpoint.weights,
            OPTIMIZER: optimizer.pop("tensors"),
            SELECTED: checkpoint.selected_weights,
        }
        self.before_writing()
        try:
            for leftover in self.folder.glob(".partial-*"):
                remove(leftover)
            if path.exists() and path not in self.all():  # somebody's copy of another step
                path.rename(path.with_name(f"copy-{secrets.token_hex(4)}-{path.name}"))
            with atomic(path) as partial:
                partial.mkdir()
                for name, tensors in files.items():
                    save_file(tensors, partial / name)
                state = {
                    "format": "conceptshift-checkpoint",
                    "version": FORMAT_VERSION,
                    "step": checkpoint.step,
                    "optimizer": optimizer,
                    "notes": checkpoint.notes,
                    "sha256": {name: checksum(partial / name) for name in files},
                }
                (partial / STATE).write_text(json.dumps(state | {"own_sha256": json_digest(state)}, indent=1))
                for name in files:  # safetensors makes its files private, whatever the umask says
                    shutil.copymode(partial / STATE, partial / name)
        except (OSError, SafetensorError) as error:
            raise TrainingError(
                f"{path} could not be written ({error}). Earlier checkpoints are unharmed: "
                "free some disk space or allow writing there, and run the same command again."
            ) from error
        for old in self.all()[: -self.keep]:
            # Renamed first, so that a kill leaves no half-deleted folder that looks like a checkpoint.
            remove(old.rename(old.with_name(f".partial-{old.name}")))


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise InputError(f"{path} is not visible to every rank. Put run_dir on a file system that all nodes share.")
    state = json.loads((path / STATE).read_bytes())
    return Checkpoint(
        state["step"],
        load_file(path / WEIGHTS),
        OptimizerState(load_file(path / OPTIMIZER), **state["optimizer"]),
        load_file(path / SELECTED),
        state["notes"],
    )
