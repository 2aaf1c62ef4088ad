"""`edit`: a new run, from a finished one's stored features, that does without some of its concepts."""

import contextlib
import io
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainer.adaptation.kinds import fair_sample, sample_size
from trainer.config import Config
from trainer.errors import InputError
from trainer.explain.predictor import Predictor
from trainer.storage.run_data import open_run_data
from trainer.storage.run_folder import holds_run, stored_config
from trainer.storage.samples import SAMPLES


@dataclass(frozen=True)
class Edit:
    """What changed."""

    model: Predictor
    removed: list[str]
    stand_ins: list[str]
    """Concepts that went too, since they look like the removed ones or come and go with them."""
    replaced: list[str]
    """Others that the new model no longer needs."""
    added: list[str]
    images: int
    changes: Counter[tuple[str, str]]
    """Of that many of the target's images: how many went from one class to another."""
    accuracy: tuple[float, float] | None
    """Before and after, on the run's test images."""


def edit(
    model: Predictor,
    remove: Sequence[str],
    out: str | os.PathLike[str],
    train: Callable[..., Predictor],
    moved: dict[str, str] | None = None,
) -> Edit:
    """`moved` replaces settings of the run's `data` section."""
    out, own_names = Path(out).expanduser(), _own_names(model, remove)
    config = _settings(model, own_names, out.absolute())
    data = open_run_data(model.run_dir, model.description, moved or {})
    config.data = config.data.model_copy(update={name: getattr(data.settings, name) for name in moved or ()})
    with contextlib.chdir(data.folder), contextlib.redirect_stdout(io.StringIO()):  # the run's paths start there
        train(config.as_written())
    if (model.run_dir / SAMPLES).exists() and not (out / SAMPLES).exists():  # what `suggest` picked is still no audit
        shutil.copyfile(model.run_dir / SAMPLES, out / SAMPLES)
    new = Predictor.open(out, str(model.device))

    images = fair_sample(data.splits.target or data.splits.source, sample_size(len(model.class_names)))
    before, after = (np.array(own.class_names)[own.outputs(images).probabilities.argmax(1)] for own in (model, new))
    changes = Counter(pair for pair in zip(before.tolist(), after.tolist(), strict=True) if pair[0] != pair[1])
    shown = dict(zip(model.model.concept_names, model.concept_names, strict=True))
    stand_ins = new.metrics["concepts"]["parts"].get("stand_ins", [])
    replaced = [name for name in shown if name not in (*new.model.concept_names, *own_names, *stand_ins)]
    removed, stand_ins, replaced = ([shown[name] for name in names] for names in (own_names, stand_ins, replaced))
    added = [name for name in new.model.concept_names if name not in shown]
    scores = [own.metrics.get("target", {}).get("accuracy") for own in (model, new)]
    accuracy = None if None in scores else (scores[0], scores[1])
    return Edit(new, removed, stand_ins, replaced, added, len(images), changes, accuracy)


def _own_names(model: Predictor, remove: Sequence[str]) -> list[str]:
    """A categorical column goes whole, since its other values would tell the removed one."""
    names = []
    for name in remove:
        if name in model.concept_names or name not in model.categories:
            name = model.model.concept_names[model.concept_column(name)]
        columns = [[*own.values()] for key, own in model.categories.items() if name in (key, *own.values())]
        names += columns[0] if columns else [name]
    return list(dict.fromkeys(names))


def _settings(model: Predictor, names: list[str], out: Path) -> Config:
    run_dir, method = model.run_dir.absolute(), model.description.method
    if not names:
        raise InputError("--remove: name at least one concept.")
    if method != "adapt":
        raise InputError(
            f"{model.run_dir} is a {method} run. edit works on the stored features of `conceptshift adapt`."
        )
    config = stored_config(run_dir) if model.has_run and (run_dir / "metrics.json").exists() else None
    if config is None:
        raise InputError(f"{model.run_dir} is not a whole, finished run. edit needs its settings, and its images.")
    if not config.data.source:
        raise InputError(
            f"{model.run_dir} has no source images to learn from again. Edit the run that it went on from."
        )
    if out.resolve().is_relative_to(run_dir.resolve()):
        raise InputError(f"--out: {out} is the run itself or lies in it. Name a new folder.")
    if holds_run(out):  # the same edit resumes
        earlier = stored_config(out)
        is_taken = earlier is not None and (earlier.init, earlier.options.get("without")) != (
            str(run_dir),
            sorted(names),
        )
    else:
        is_taken = out.is_file() or any(out.glob("[!.]*"))
    if is_taken:
        raise InputError(f"--out: {out} holds something else. Name a new folder.")
    # It asks only the teachers that the run had, whose answers are in the cache.
    teachers = model.metrics.get("adaptation", {}).get("teachers", [])
    config.options |= {
        "without": sorted(names),
        "parts": "always",
        "tune": "always" if "tuned" in teachers else "never",
    }
    config.options["class_names"] = config.options.get("class_names") if "names" in teachers else "never"
    config.options["discovered"] = (model.description.spec.parts and config.options.get("discovered")) or None
    config.init, config.run_dir, config.network.regions, config.trackers = str(run_dir), str(out), True, []
    return config
