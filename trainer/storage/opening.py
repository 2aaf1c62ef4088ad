"""Opens the model that a path stands for: a finished run's, or the one in a stopped run's checkpoint."""

import logging
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from trainer.config import Config
from trainer.data.splits import open_splits
from trainer.errors import InputError
from trainer.evaluation.criteria import choose
from trainer.methods import is_users_method
from trainer.methods.building import build_method
from trainer.models.classifier import Classifier
from trainer.storage.checkpoint_files import (
    SELECTED,
    STATE,
    WEIGHTS,
    DamagedCheckpoint,
    checked_state,
    checkpoints_in,
    newest_notes,
    step_of,
)
from trainer.storage.model import (
    DESCRIPTION,
    Description,
    describe_model,
    find_model,
    load_model,
    read_description,
    rebuild_model,
    with_names,
)
from trainer.storage.run_folder import stored_config

_log = logging.getLogger(__name__)


def open_model(path: Path, method: str | None = None) -> tuple[Classifier, Description, Path]:
    """Also returns the model's folder, which a stopped run may not have yet."""
    if (whole := path.absolute()).parent.name == "checkpoints" and (
        (path / STATE).is_file() or whole in checkpoints_in(whole.parent)
    ):
        return _from_checkpoints([path], whole.parents[1] / "model", method)
    checkpoints = checkpoints_in(path / "checkpoints")
    if checkpoints and not (path / "model" / DESCRIPTION).exists():
        return _from_checkpoints(checkpoints, path / "model", method)
    folder = find_model(path)
    model, description = load_model(folder, method)
    if checkpoints and step_of(checkpoints[-1]) > (description.steps or float("inf")):
        _log.warning(
            "This is the finished model, of step %d. Training has since gone on; for that, give %s.",
            *(description.step, checkpoints[-1]),
        )
    return model, description, folder


def _from_checkpoints(
    checkpoints: list[Path], folder: Path, method: str | None
) -> tuple[Classifier, Description, Path]:
    for path in reversed(checkpoints):
        try:
            state = checked_state(path, (WEIGHTS, SELECTED))
        except DamagedCheckpoint as cause:
            _log.warning("%s is damaged (%s).", path, cause)
            continue
        notes, step = state["notes"], state["step"]
        if "model" not in notes:
            notes |= _missing_record(folder.parent, notes["fingerprints"])
        if weights := load_file(path / SELECTED):
            step = choose(notes["evaluations"], notes["settings"]["select"])["step"]
        else:
            everything = load_file(path / WEIGHTS).items()
            weights = {name.removeprefix("model."): value for name, value in everything if name.startswith("model.")}
        description = Description.model_validate(notes["model"] | {"step": step})
        model = rebuild_model(description, weights, path, method)
        _log.warning("This is the model of step %d of %d, from the checkpoint %s.", step, description.steps, path)
        return model, with_names(description, model, folder), folder
    raise InputError(f"{folder.parent} has no whole checkpoint to predict from. Restore one from a copy.")


def _missing_record(run_dir: Path, fingerprints: dict[str, str]) -> dict[str, Any]:
    """An earlier release's checkpoint does not describe its model, so the settings and the data have to."""
    need = f"{run_dir} is unfinished, and its checkpoint needs the training data to name the classes."
    config = stored_config(run_dir)
    assert config is not None  # there is a checkpoint
    if is_users_method(config.method):
        raise InputError(f"{run_dir} is damaged: its checkpoint does not describe a model. Restore it from a copy.")
    try:
        splits = open_splits(config.data, needs_concept_labels=False)
    except InputError as error:
        raise InputError(f"{need} {error}") from error
    if splits.training_fingerprints() != fingerprints:
        raise InputError(f"{need} That data has changed. Run this where the run was trained, on the same data.")
    description = describe_model(config, build_method(config, splits), splits, step=0, steps=config.steps)
    return {"model": description.model_dump(mode="json"), "settings": config.as_written()}


def stored_architecture(config: Config) -> dict[str, Any] | None:
    """`ModelSpec.architecture` for a run whose backbone will get its weights from a checkpoint or from `init`.

    Such a run needs neither the backbone's folder nor the network.
    """
    if checkpoints_in(Path(config.run_dir, "checkpoints")):
        spec = newest_notes(Path(config.run_dir)).get("model", {}).get("spec")
        return None if spec is None else spec.get("architecture") or {}
    if config.init:
        earlier = read_description(find_model(Path(config.init).expanduser()))
        has_known_parts = not is_users_method(earlier.method) or earlier.method == config.method
        if has_known_parts and (earlier.spec.backbone, earlier.spec.image_size) == (
            config.backbone,
            config.data.image_size,
        ):
            return earlier.spec.architecture or {}
    return None
