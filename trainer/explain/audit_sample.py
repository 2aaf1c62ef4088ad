"""Draws the random sample that a person labels for an audit. The model's answers play no part in it."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_shards import ImageSet
from data_shards.errors import some_of
from trainer.errors import InputError
from trainer.explain.label_sheet import NO_CLASS, check_sheet, page_of, write_sheet
from trainer.methods import is_users_method
from trainer.prediction.model import StoredModel
from trainer.storage.evidence import name_of_set
from trainer.storage.model import DESCRIPTION
from trainer.storage.samples import Draw, read_samples, write_samples
from trainer.trust.abstention import labels_for_error
from trainer.trust.intervals import expected_width, labels_for_width

_CLASSES_SHOWN = 40
_log = logging.getLogger(__name__)


def draw_audit(
    model: StoredModel, images: ImageSet, count: int, out: Path, seed: int = 0, earlier: Sequence[ImageSet] = ()
) -> None:
    """Writes the sheet and its page, and prints what to do. No image of the `earlier` sheets is drawn again."""
    if count < 1 or seed < 0:
        raise InputError("--count must be at least 1, and --seed at least 0.")
    check_auditable(model)
    check_sheet(out)
    samples = read_samples(model.run_dir)
    ids, rows = np.unique(images.content_ids, return_index=True)
    is_used = np.isin(ids, unusable_images(model))
    is_free = ~is_used & ~np.isin(ids, np.concatenate([ids[:0], *(sheet.content_ids for sheet in earlier)]))
    if not is_free.any():
        raise InputError(
            f"Every image of {images.title} trained the model with its label, was picked by `suggest` or is in an "
            "earlier sheet. Give other images of the kind that the model will be used on."
        )
    if is_used.any():
        _log.info("%d images trained the model or were picked by `suggest`, and are not drawn.", is_used.sum())
    if is_free.sum() < count:
        _log.warning("%s has only %d distinct images that can be drawn.", images.title, is_free.sum())
    # RandomState's streams are frozen across NumPy versions. A model trained again gets the same sample.
    order = np.random.RandomState(seed % 2**32).permutation(len(ids))
    drawn = images.subset(rows[order[is_free[order]][:count]])
    name = name_of_set([f"/{pack.manifest.origin}" for pack in images.packs])  # only its last part
    draw = Draw(images=name, sheet=str(out.absolute()), ids=drawn.content_ids.tolist(), left_out=int(is_used.sum()))
    samples.draws = [*(other for other in samples.draws if other != draw), draw]
    write_samples(model.run_dir, samples)
    write_sheet(out, drawn, model.class_names)
    print(f"Wrote {len(drawn):,} random images to {out}. Fill in its column 'label', or open {page_of(out)}.")
    print(f"The classes are {some_of(model.class_names, _CLASSES_SHOWN)}; for anything else, write {NO_CLASS!r}.")
    print("Label from the top and skip none. You may stop early.")
    print(planning(model, len(drawn) + sum(map(len, earlier))), flush=True)


def command_to_score(model: StoredModel, sheets: Sequence[Path]) -> str:
    method = ["--method", model.description.method] * is_users_method(model.description.method)
    return shlex.join(["conceptshift", "audit", str(model.run_dir), *method, "--labels", *map(str, sheets)])


def check_auditable(model: StoredModel) -> None:
    if not (model.folder / DESCRIPTION).is_file() or (
        model.description.version > 1 and not model.description.weights_sha256
    ):
        raise InputError("Only a finished model can be audited, and this is a checkpoint's. Finish the run first.")


def unusable_images(model: StoredModel) -> np.ndarray:
    """The hashes of the images that never count in an audit."""
    suggested = np.array(read_samples(model.run_dir).suggested, np.uint64)
    return np.concatenate([model.description.labelled_images(), suggested])


def labels_needed(model: StoredModel, width: float) -> int:
    if not 0.01 <= width < 1:
        raise InputError("--width must be from 0.01 to under 1. For 5 points either way, give 0.1.")
    return labels_for_width(width, _accuracy_to_plan_for(model))


def planning(model: StoredModel, count: int) -> str:
    """What so many labels can show, and how many a narrower interval needs."""
    accuracy = _accuracy_to_plan_for(model)
    others = ", ".join(
        f"{labels_needed(model, width):,} labels for {100 * width:g} points" for width in (0.2, 0.1, 0.05)
    )
    return (
        f"With {count:,} labels the 95% interval is {100 * expected_width(count, accuracy):.0f} points wide if the "
        f"accuracy is {accuracy:.0%}, and narrower if it is higher. It takes {others}.\n"
        f"`predict --max-error 0.05` needs at least {labels_for_error(0.05)}, and accepts more with several hundred."
    )


def _accuracy_to_plan_for(model: StoredModel) -> float:
    """The interval is widest at a half, so this is the lowest likely accuracy down to that."""
    verdict = model.verdict
    return max(0.5, ((verdict and (verdict.interval or verdict.accuracy_range)) or (0.5,))[0])
