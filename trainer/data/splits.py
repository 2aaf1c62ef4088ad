"""Opens a run's data and decides which images may train, which may select and which may only be scored."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from data_shards import Conversion, DataError, ImageSet
from data_shards.conversion import USUAL
from data_shards.errors import some_of
from data_shards.names import positions_of
from data_shards.scales import conversion_of, on_one_scale
from data_shards.turns import one_rank_first
from trainer.config import Data
from trainer.data.inputs import Inputs, concept_phrases
from trainer.data.inputs import check_paths as check_paths
from trainer.errors import InputError, nearest
from trainer.models.spec import ModelSpec

_log = logging.getLogger(__name__)


@dataclass
class Splits:
    source: ImageSet
    target: ImageSet | None = None
    """Carries no labels at all."""
    labelled: ImageSet | None = None
    validation: ImageSet | None = None
    source_validation: ImageSet | None = None
    test: ImageSet | None = None
    test_is_development: bool = False
    drop_overlap: bool = True
    conversion: Conversion = USUAL
    """How further images must be brought to the model."""
    source_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))
    """The source images whose labels train or select."""
    word_concepts: tuple[str, ...] = ()
    """A text model labels these once the run has begun. Here they have only what a table says."""
    protocol: dict[str, Any] = field(default_factory=dict)
    """Counts that a reader of the results needs."""

    def sets(self) -> dict[str, ImageSet]:
        return {name: value for name, value in vars(self).items() if isinstance(value, ImageSet)}

    def few_shot_ids(self) -> np.ndarray:
        """The target images whose labels train or select."""
        sets = (images.content_ids for images in (self.labelled, self.validation) if images is not None)
        return np.concatenate([np.empty(0, np.uint64), *sets])

    def training_fingerprints(self) -> dict[str, str]:
        return {name: images.fingerprint for name, images in self.sets().items() if name != "test"}


def open_splits(
    data: Data, needs_concept_labels: bool, model: ModelSpec | None = None, conversion: Conversion = USUAL
) -> Splits:
    """An existing `model` gives the word concepts and its `conversion`, and the names if there is no source."""
    with one_rank_first(data.model_dump_json()):
        return _open_splits(data, needs_concept_labels, model, conversion)


def _open_splits(data: Data, needs_concept_labels: bool, model: ModelSpec | None, earlier: Conversion) -> Splits:
    inputs = Inputs(data)
    given = replace(inputs.conversion, bands=inputs.conversion.bands or earlier.bands)
    words = model.word_concepts if model else tuple(concept_phrases(data).values())
    if model and not data.source:
        source = ImageSet.empty(model.class_names, model.concept_names, model.concept_groups)
    else:
        source = _open_source(inputs, given, needs_concept_labels and not words, words)
    target = _open_like(source, inputs, "target", given)
    domains = [source] if target is None else [target, source]  # the model is meant for the target
    domains = domains if given.levels else on_one_scale(domains, earlier.levels)
    source, target = domains[-1], None if target is None else domains[0]
    conversion = conversion_of(domains, replace(given, levels=given.levels or earlier.levels))

    splits = Splits(_with_labels(source, "source") if len(source) else source, word_concepts=words)
    if data.source_skew > 1:
        splits.source = _skewed(splits.source, data, data.source_skew)
    splits.source_ids = splits.source.content_ids
    if data.source_validation:
        held_out = max(1, round(data.source_validation * len(splits.source)))
        splits.source_validation, splits.source = _hold_out(splits.source, held_out, data, "source_validation")

    further = {name: _open_like(source, inputs, name, conversion) for name in ("labelled", "validation", "test")}
    # Where only these have deep images, those that train give the scale.
    splits.conversion = conversion_of(list(filter(None, [*domains, further["labelled"]])), conversion)
    splits.labelled, splits.validation, splits.test = (
        images and images.converted(splits.conversion) for images in further.values()
    )
    if target is not None and data.development:
        development, target = _hold_out(target, data.development, data, "development")
        splits.test, splits.test_is_development = _with_labels(development, "development"), True
    drawn = target is not None and data.shots > 0 and splits.labelled is None
    if target is not None and drawn:
        splits.labelled, validation = _draw_shots(target, data)
        splits.validation = splits.validation or validation
    if target is not None:
        splits.target = target.without_labels()
    splits.drop_overlap = drawn or data.drop_overlap
    if splits.test is not None:
        splits.test, counts = settle_overlap(splits.test, splits.few_shot_ids(), splits.drop_overlap, splits.source_ids)
        splits.protocol |= counts
    splits.protocol |= {"images": {name: len(images) for name, images in splits.sets().items()}}
    splits.protocol |= {"classes": len(source.class_names), "shots": data.shots, "split_seed": data.split_seed}
    splits.protocol["fingerprints"] = {name: images.fingerprint for name, images in splits.sets().items()}
    splits.protocol["notes"] = sorted({note for images in splits.sets().values() for note in images.notes})
    return splits


def _open_source(inputs: Inputs, conversion: Conversion, needs_concept_labels: bool, words: Sequence[str]) -> ImageSet:
    """With a column for each phrase. It is the table's if that has one of the name, and otherwise all unknown."""
    data, source = inputs.data, inputs.open("source", conversion)
    if not len(source.class_names):
        raise InputError(
            f"data.source: {data.source} has no class labels. Give a folder per class, a list with labels or a table "
            "with a 'label' column; data.label_column names another column, or several one-hot ones."
        )
    if len(source.class_names) < 2:
        raise InputError(f"data.source: {data.source} has only one class. Give at least two.")
    if needs_concept_labels and not (source.concepts >= 0).any():
        raise InputError(
            f"data.source: {data.source} has no concept labels, and this method learns from them. "
            "Give a table with --data.concepts, name a table's columns with --data.concept_columns, "
            "give phrases with --data.concept_words, or use --method unified, which finds its own concepts."
        )
    extra = [name for name in data.extra_classes if name not in source.class_names]
    columns = dict(zip(positions_of(words, source.concept_names), words, strict=True))
    names = [columns.get(column, name) for column, name in enumerate(source.concept_names)]
    names += [phrase for phrase in words if phrase not in names]
    return source.aligned_to((*source.class_names, *extra), names)


def warn_of_foreign_concepts(images: ImageSet, concept_names: Sequence[str]) -> None:
    """Says which of a set's concept labels cannot be used, because the model has no concepts of those names."""
    positions = positions_of(images.concept_names, concept_names)
    if concept_names and (foreign := [name for name, k in zip(images.concept_names, positions, strict=True) if k < 0]):
        _log.warning(
            "The concepts %s of %s match none of the model's (%s), so they are not used or scored. "
            "Give a concept the same name in every table.",
            *(some_of(foreign), images.title, some_of(concept_names)),
        )


def _open_like(source: ImageSet, inputs: Inputs, setting: str, conversion: Conversion) -> ImageSet | None:
    """Another domain's images, numbered as the source's classes and concepts are."""
    data = inputs.data
    if not getattr(data, setting):
        return None
    images = inputs.open(setting, conversion, source.class_names)
    if not images.class_names and setting != "target":
        raise InputError(f"data.{setting}: {getattr(data, setting)} has no class labels. Leave it out, or label it.")
    try:
        images.aligned_to(source.class_names, source.concept_names)
    except DataError as error:
        hint = f" If these are not classes, write {data.target}:unlabelled." if setting == "target" else ""
        hint += " If the source really lacks a class, list it in data.extra_classes."
        raise InputError(f"data.{setting} and data.source name their classes differently. {error}{hint}") from error
    if setting != "target" or data.development:
        images = inputs.with_source_table(images, setting, source)
        warn_of_foreign_concepts(images, source.concept_names)
    images = images.aligned_to(source.class_names, source.concept_names)
    if data.absent_classes:
        images = _without_absent_classes(_with_labels(images, setting), data)
    if data.skew > 1 and setting in ("target", "test"):
        images = _skewed(_with_labels(images, setting), data, data.skew)
    return images if setting == "target" else _with_labels(images, setting)


def _without_absent_classes(images: ImageSet, data: Data) -> ImageSet:
    names = images.class_names
    for name in data.absent_classes:
        if name not in names:
            raise InputError(f"data.absent_classes: the source has no class {name!r}.{nearest(name, names)}")
    kept = np.flatnonzero(~np.isin(images.labels, [names.index(name) for name in data.absent_classes]))
    if not len(kept):
        raise InputError("data.absent_classes leaves no image. Name fewer classes.")
    return images.subset(kept)


def _skewed(images: ImageSet, data: Data, skew: float) -> ImageSet:
    """Class sizes that fall geometrically, as large as the images allow."""
    shares = np.geomspace(1, 1 / skew, len(images.class_names))
    counts = np.bincount(images.labels, minlength=len(shares))
    wanted = np.ceil(shares * (counts / shares)[counts > 0].min()).astype(int)
    order = _shuffled(images, data, "skew")
    kept = [order[images.labels[order] == label][:count] for label, count in enumerate(wanted)]
    return images.subset(np.sort(np.concatenate(kept)))


def _with_labels(images: ImageSet, setting: str) -> ImageSet:
    known = np.flatnonzero(images.labels >= 0)
    if not len(known):
        raise InputError(f"data.{setting} needs images with class labels, and there are none.")
    if len(known) < len(images):
        _log.warning("data.%s: %d images have no class and are left out.", setting, len(images) - len(known))
        return images.subset(known)
    return images


def _shuffled(images: ImageSet, data: Data, purpose: str) -> np.ndarray:
    salt = int.from_bytes(hashlib.sha256(purpose.encode()).digest()[:4], "big")
    # RandomState's streams are frozen across NumPy versions, so a recorded seed always gives the same draw.
    return np.random.RandomState([data.split_seed, salt]).permutation(len(images))


def _hold_out(images: ImageSet, count: int, data: Data, setting: str) -> tuple[ImageSet, ImageSet]:
    if count >= len(images):
        raise InputError(f"data.{setting} would hold out all {len(images)} images. Lower it.")
    order = _shuffled(images, data, setting)
    return images.subset(np.sort(order[:count])), images.subset(np.sort(order[count:]))


def _draw_shots(target: ImageSet, data: Data) -> tuple[ImageSet, ImageSet | None]:
    if not (target.labels >= 0).any():
        raise InputError(
            f"data.shots draws labelled images from data.target, and {data.target} has no labels. "
            "Give the labelled ones with --data.labelled, or set --data.shots 0."
        )
    order = _shuffled(target, data, "shots")
    by_class = {name: order[target.labels[order] == label] for label, name in enumerate(target.class_names)}
    if short := [f"{name} ({len(rows)})" for name, rows in by_class.items() if len(rows) < data.shots]:
        _log.warning("data.shots: these classes have fewer than %d target images: %s", data.shots, ", ".join(short))
    end = data.shots + (0 if data.validation else data.validation_shots)
    labelled = np.sort(np.concatenate([rows[: data.shots] for rows in by_class.values()]))
    validation = np.sort(np.concatenate([rows[data.shots : end] for rows in by_class.values()]))
    return target.subset(labelled), target.subset(validation) if len(validation) else None


def settle_overlap(
    test: ImageSet, few_shot_ids: np.ndarray, drop: bool = True, source_ids: np.ndarray | None = None
) -> tuple[ImageSet, dict[str, int]]:
    """Leaves out and counts the test images whose labels were used. Without `drop`, the few-shot ones are scored.

    Where none would be left, all are scored, and the counts say that this is training accuracy.
    """
    is_shot = np.isin(test.content_ids, few_shot_ids)
    is_source = np.isin(test.content_ids, np.empty(0, np.uint64) if source_ids is None else source_ids)
    if (is_shot | is_source).all():
        _log.warning("Every image to score also trained or chose the model, so the score is training accuracy.")
        return test, {"training_accuracy": True}
    left_out, counts = is_source | (is_shot & drop), {}
    if count := int(left_out.sum()):
        _log.info("%d of the images to score also trained or chose the model, and are left out.", count)
        test, counts["test_images_left_out"] = test.subset(~left_out), count
    if count := int((is_shot & ~left_out).sum()):
        _log.warning("%d test images are also in data.labelled or data.validation, and are scored as asked.", count)
        counts["test_overlap"] = count
    return test, counts
