"""From the labels of a random sample to a measured accuracy, a recalibrated model and its stored evidence."""

import datetime
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_shards import ImageSet
from data_shards.errors import plain, some_of
from data_shards.layout import AUTOMATIC
from data_shards.names import loose, positions_of
from data_shards.sources.headings import ADVICE_HEADINGS, matching
from data_shards.sources.resolve import TABLE_SUFFIXES
from data_shards.sources.tables import table_headings
from trainer.errors import InputError, nearest
from trainer.evaluation.looks import look
from trainer.explain.audit_sample import check_auditable, unusable_images
from trainer.explain.label_sheet import NO_CLASS
from trainer.plumbing.files import write_json
from trainer.prediction.model import StoredModel
from trainer.storage.audit import Audit, Measured, write_audit
from trainer.storage.evidence import abstention_in_words, in_metrics, name_of_set
from trainer.storage.model import weights_checksum, with_audit
from trainer.storage.samples import Draw, read_samples
from trainer.trust.abstention import gaps_of, labels_for_error, margins_of
from trainer.trust.calibration import temperature_from_labels
from trainer.trust.drift import Reference
from trainer.trust.intervals import interval

_BLANK, _OTHER = -2, -1
_CLASSES_SHOWN = 12
_log = logging.getLogger(__name__)


def open_sheet(model: StoredModel, sheet: Path) -> ImageSet:
    """Its images are found beside it, or where a sheet was drawn: a browser saves it among the downloads."""
    if not sheet.is_file() or sheet.suffix.lower() not in TABLE_SUFFIXES:
        raise InputError(f"{sheet} is no table. Give the CSV file that `conceptshift audit RUN IMAGES` wrote.")
    if matching(table_headings(sheet, AUTOMATIC), ADVICE_HEADINGS[:1]):
        raise InputError(
            f"{sheet} is from `suggest`, which picks hard images and shows the model's guesses, so it cannot be an "
            "audit. Draw a random sample: conceptshift audit RUN IMAGES --count 100 --out sheet.csv"
        )
    drawn = [Path(draw.sheet) for draw in read_samples(model.run_dir).draws]
    homes = [own.parent for own in [*drawn, *(own for own in drawn if sheet.stem.startswith(own.stem))]]
    return model.image_set(sheet.absolute(), root=homes[-1] if homes else None)


def score_audit(model: StoredModel, sheets: Sequence[Path]) -> Audit:
    """Stores the audit in the model's folder, in place of any earlier one. `model` is recalibrated too."""
    check_auditable(model)
    metrics = model.metrics if model.has_run and (model.run_dir / "metrics.json").is_file() else None
    sets = [open_sheet(model, sheet) for sheet in sheets]
    draws = [_draw_of(model, images) for images in sets]
    images, labels = _counted(model, sheets, sets, draws)
    seen = look(model.model, (batch.views["eval"] for batch in model.pass_over(images)))
    logits, is_labelled = seen.logits.double().numpy(), labels != _BLANK
    right, skipped = (logits.argmax(1) == labels)[is_labelled], int((~is_labelled).sum())
    earlier = model.description.temperature
    if model.model.logit_layers():
        temperature = temperature_from_labels(logits[is_labelled] * earlier, labels[is_labelled])
    else:
        temperature = earlier
    logits *= earlier / temperature
    gaps, names = gaps_of(logits, labels.clip(min=_OTHER)), (*model.class_names, NO_CLASS)
    order = np.lexsort((gaps, margins_of(logits)))  # which tells nothing of the images
    audit = Audit(
        **_measured(right, skipped).model_dump(),
        weights_sha256=weights_checksum(model.folder, model.description),
        date=datetime.date.today().isoformat(),
        images=" + ".join(
            dict.fromkeys(d.images if d else name_of_set(s.name) for d, s in zip(draws, sheets, strict=True))
        ),
        by_class={
            names[k]: _measured(right[labels[is_labelled] == k], skipped) for k in np.unique(labels[is_labelled])
        },
        skipped=skipped,
        caveats=_caveats(model, images, draws, skipped),
        temperature=temperature,
        margins=margins_of(logits)[order].tolist(),
        gaps=[gap if math.isfinite(gap) else None for gap in gaps[order].tolist()],
        reference=Reference.of(seen.unit.numpy()),
    )
    write_audit(model.folder, audit)
    model.model.divide_logits(temperature / earlier)
    model.description = with_audit(model.description, audit)
    if metrics is not None:
        write_json(model.run_dir / "metrics.json", metrics | in_metrics(model.description))
    return audit


def _measured(right: np.ndarray, skipped: int) -> Measured:
    return Measured(accuracy=float(right.mean()), interval=interval(right.sum(), len(right), skipped), n=len(right))


def _draw_of(model: StoredModel, sheet: ImageSet) -> Draw | None:
    """The draw that the sheet is, or is the top of."""
    ids = set(sheet.content_ids.tolist())
    return next((own for own in read_samples(model.run_dir).draws[::-1] if set(own.ids[: len(ids)]) == ids), None)


def _counted(
    model: StoredModel, sheets: Sequence[Path], sets: Sequence[ImageSet], draws: Sequence[Draw | None]
) -> tuple[ImageSet, np.ndarray]:
    """The distinct images that count, and their labels. Those that were skipped are among them, as blanks."""
    labels = np.concatenate([_labels(model, *pair) for pair in zip(sheets, sets, strict=True)])
    images = ImageSet.joined([own.without_labels() for own in sets])
    found: dict[int, int] = {}
    for row in np.flatnonzero(labels != _BLANK).tolist():
        if labels[found.setdefault(int(images.content_ids[row]), row)] != labels[row]:
            raise InputError(f"{plain(images.name(row))} is given twice, with different labels. Keep one.")
    if not found:
        raise InputError(f"{some_of(map(str, sheets))} has no labels yet. Fill in its column 'label', and save it.")
    rows = {own: row for row, own in enumerate(images.content_ids.tolist())}
    passed: list[int] = []
    for draw, sheet in zip(draws, sets, strict=True):
        ids = draw.ids[: len(sheet)] if draw else []
        passed += ids[: max((place for place, own in enumerate(ids) if own in found), default=0)]
    counted = np.array(sorted(({own: rows[own] for own in passed} | found).values()))
    is_used = np.isin(images.content_ids[counted], unusable_images(model))
    why = "trained the model with their labels or were picked by `suggest`"
    if (is_used | (labels[counted] == _BLANK)).all():
        raise InputError(f"All these images {why}, so they cannot be an audit. Draw a new sample.")
    if is_used.any():
        _log.warning("%d of these images %s, and are left out.", is_used.sum(), why)
    return images.subset(counted[~is_used]), labels[counted[~is_used]]


def _labels(model: StoredModel, sheet: Path, images: ImageSet) -> np.ndarray:
    classes = positions_of(images.class_names, model.class_names)
    for name, place in zip(images.class_names, classes, strict=True):
        if place < 0 and loose(name) != NO_CLASS:
            raise InputError(
                f"{sheet}: the model has no class {name!r}.{nearest(name, model.class_names)} "
                f"For an image of none of its classes, write {NO_CLASS!r}."
            )
    return np.array([*classes, _BLANK])[images.labels]


def _caveats(model: StoredModel, images: ImageSet, draws: Sequence[Draw | None], skipped: int) -> list[str]:
    description, caveats = model.description, []
    if skipped:
        caveats.append(f"{skipped:,} images were skipped. The intervals allow for their being all wrong, or all right.")
    if not all(draws):
        caveats.append("`audit` did not draw this sample, so the figures hold only if it was chosen at random.")
    if left_out := max((draw.left_out for draw in draws if draw), default=0):
        caveats.append(f"It says nothing of the {left_out:,} images that were picked or labelled for training.")
    if description.target_images is None and description.data.get("target", True):
        caveats.append("If the model was adapted to these very images, the figures may flatter new ones.")
    elif adapted := np.isin(images.content_ids, np.frombuffer(description.target_images or b"", np.uint64)).sum():
        which = "these very images" if adapted == len(images) else f"{adapted:,} of these images"
        caveats.append(f"The model was adapted to {which}, so the figures may flatter new ones.")
    if not description.source_images or description.few_shot_count > len(description.few_shot_images):
        caveats.append("Without the run's record of its images, those that trained it could not be left out.")
    return caveats


def audit_in_words(model: StoredModel, audit: Audit) -> str:
    assert model.verdict is not None
    worst = sorted(audit.by_class.items(), key=lambda pair: (pair[1].accuracy, -pair[1].n))[:_CLASSES_SHOWN]
    width = max(len(plain(name)) for name, _ in worst)
    lines = [f"{model.verdict.verdict.capitalize()}. {model.verdict.summary}", *audit.caveats, "By class, worst first:"]
    lines += [
        f"  {plain(name):{width}}  {own.accuracy:4.0%} of {own.n:<4,} ({own.interval[0]:.0%} to {own.interval[1]:.0%})"
        for name, own in worst
    ]
    if more := len(audit.by_class) - len(worst):
        lines.append(f"  {more:,} more are in the report.")
    if absent := [name for name in model.class_names if name not in audit.by_class]:
        lines.append(f"  The sample has no image of {some_of(absent)}.")
    if model.model.logit_layers():
        lines.append("Its confidence is now calibrated to these labels.")
    lines.append(abstention_in_words(audit.thresholds))
    if audit.n < labels_for_error(0.05):
        lines.append(f"An error of 5% needs at least {labels_for_error(0.05)} labels.")
    return "\n".join(lines)
