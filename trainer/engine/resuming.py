"""Takes a run up where its newest checkpoint left it, or else at its start."""

import logging
from pathlib import Path
from typing import Any

from trainer.collectives import from_first_rank, rank
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.engine.checkpoints import Checkpoint, Checkpoints, read_checkpoint
from trainer.engine.feed import Feed
from trainer.engine.loop import Loop
from trainer.engine.selection import Selection
from trainer.engine.stepper import Stepper
from trainer.errors import InputError
from trainer.methods import source_digest
from trainer.storage.model import describe_model

_log = logging.getLogger(__name__)


def checkpoint_to_resume(config: Config, checkpoints: Checkpoints, splits: Splits) -> Checkpoint | None:
    name = from_first_rank(path.name if rank() == 0 and (path := checkpoints.newest_whole()) else None)
    if name is None:
        results = (Path(config.run_dir, name) for name in ("metrics.json", "model/model.safetensors"))
        if rank() == 0 and any(file.exists() for file in results):
            raise InputError(
                f"{config.run_dir} holds a finished run whose checkpoints are gone. Choose another run_dir."
            )
        return None
    checkpoint = read_checkpoint(checkpoints.folder / name)
    before, now = checkpoint.notes["fingerprints"], splits.training_fingerprints()
    if changed := [split for split in before | now if before.get(split) != now.get(split)]:
        raise InputError(
            f"{config.run_dir} holds a run on other data: the {changed[0]} images or their labels have changed. "
            "Choose another run_dir."
        )
    if checkpoint.step > config.steps:
        raise InputError(
            f"steps: {config.run_dir} is already at step {checkpoint.step}. Raise steps, or choose another run_dir."
        )
    return checkpoint


def loop_from(
    resumed: Checkpoint | None,
    stepper: Stepper,
    feed: Feed,
    splits: Splits,
    checkpoints: Checkpoints,
    facts: dict[str, Any],
) -> Loop:
    """What only a run's first start finds out is kept in its checkpoints, and put back into `facts`."""
    config, method = feed.config, stepper.method
    selection = Selection(config, stepper, splits, feed)
    notes: dict[str, Any] = {"fingerprints": splits.training_fingerprints(), "refines_model": True}
    if resumed:
        notes, selection.weights = resumed.notes, resumed.selected_weights
        selection.history = notes.pop("evaluations")
    test = splits.test and splits.test.fingerprint
    if notes.get("test_fingerprint") != test:
        selection.forget_test_scores()
    notes["test_fingerprint"] = test
    if (code := source_digest(config.method)) and notes.setdefault("method_source", code) != code:
        edited = f"{config.method} has been edited since this run began. To train it anew, choose another run_dir."
        if resumed and resumed.step >= config.steps:  # the old weights' result would pass for the new code's
            raise InputError(edited)
        _log.warning("%s", edited)
    notes["settings"], notes["working_directory"] = config.as_written(), str(Path.cwd())
    notes["model"] = describe_model(config, method, splits, step=0, steps=config.steps).model_dump(mode="json")
    for name in ["init"] * bool(config.init) + [own for own in ("adaptation", "concepts") if own in facts]:
        facts[name] = notes.setdefault(name, facts.get(name))
    return Loop(config, stepper, feed, selection, checkpoints, notes, resumed.step if resumed else 0)
