"""Says which images are most worth labelling, how to train with them, and which source labels look wrong."""

import itertools
import json
import logging
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_shards import DataError, ImageSet
from data_shards.errors import plain, some_of
from trainer.errors import InputError
from trainer.explain.doubting import BLOCK, doubtful_labels
from trainer.explain.label_sheet import check_sheet, is_replaceable, page_of, write_sheet, write_table
from trainer.explain.looking import look_at
from trainer.methods import is_users_method
from trainer.plumbing.files import as_text
from trainer.prediction.model import StoredModel
from trainer.storage.run_data import open_run_data
from trainer.storage.run_folder import CONFIG, stored_config
from trainer.storage.samples import read_samples, write_samples
from trainer.trust.picking import pick

POOL, _PICKS_FROM_A_POOL = 8192, 1024
"""Memory is the square of a pool. A larger set is sampled, by its images' hashes."""
DOUBT_HEADER = ("image", "label", "likelier", "doubt", "notes")
_DOUBTS_SHOWN, _CLASSES_SHOWN = 5, 40
_TAKE_LABELLED = ("adapt", "unified", "rce", "source_target", "senn", "disenn", "botcl", "unsupervised_cbm")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pick:
    row: int
    """Among the images given."""
    name: str
    guess: str
    confidence: float


def suggest(predictor: StoredModel, images: ImageSet, count: int = 50) -> list[Pick]:
    """The images most worth labelling, best first. Their labels are never read, and their order changes nothing.

    It leaves out duplicates, the images of the new domain that the run has labels for, and those of its audits.
    """
    if count < 1:
        raise InputError("count must be at least 1.")
    ids, distinct = np.unique(images.content_ids, return_index=True)
    is_labelled = np.isin(ids, np.array(predictor.description.few_shot_images, np.uint64))
    audited = np.array([own for draw in read_samples(predictor.run_dir).draws for own in draw.ids], np.uint64)
    labelled, free = distinct[is_labelled][:POOL], distinct[~is_labelled & ~np.isin(ids, audited)]
    if not len(free):
        raise InputError(
            f"Every image of {images.title} has a label in the run, or was drawn for an audit. Give other images."
        )
    if len(free) < count:
        _log.warning(
            "%s has only %d distinct images that are neither labelled nor in an audit.", images.title, len(free)
        )
    shares = _even_shares(min(count, len(free)))
    pools, free = [], free[: POOL * len(shares)]
    for share, pool in zip(shares, np.array_split(free, len(shares)), strict=True):
        rows = np.concatenate([labelled, pool])
        look = look_at(predictor, images.subset(rows))
        places = pick(look.features, look.probabilities, share, len(labelled))
        confidences, guesses = (part.tolist() for part in look.probabilities[places].max(1))
        chosen = zip(rows[places].tolist(), guesses, confidences, strict=True)
        pools.append([Pick(row, images.name(row), predictor.class_names[guess], sure) for row, guess, sure in chosen])
    return [one for turn in itertools.zip_longest(*pools) for one in turn if one]


def _even_shares(count: int) -> list[int]:
    return [len(part) for part in np.array_split(np.arange(count), -(-count // _PICKS_FROM_A_POOL))]


def write_suggestions(
    predictor: StoredModel, images: ImageSet, count: int, out: Path, doubtful: Path | None = None
) -> None:
    """Writes the sheet to fill in, and prints what to do with it."""
    check_sheet(out)
    if doubtful and (doubtful.resolve() == out.resolve() or doubtful.is_dir()):
        raise InputError(f"--doubtful: {doubtful} is a folder or the same file as --out. Name another CSV file.")
    if doubtful and not is_replaceable(doubtful, DOUBT_HEADER, "notes"):
        raise InputError(f"--doubtful: {doubtful} holds notes or other work, which would be lost. Choose another name.")
    source = _source_of(predictor)
    if source is not None and (is_source := np.isin(images.content_ids, source.content_ids)).any():
        if is_source.all():
            raise InputError(f"Every image of {images.title} is in the run's source. Give the new domain's images.")
        images = images.subset(~is_source)
    picks = suggest(predictor, images, count)
    picked = images.subset([one.row for one in picks])
    samples = read_samples(predictor.run_dir)
    samples.suggested = sorted({*samples.suggested, *picked.content_ids.tolist()})
    try:
        write_samples(predictor.run_dir, samples)
    except InputError:  # then no audit can be stored there either
        _log.warning("%s cannot be written to. Leave these images out of any audit of a copy.", predictor.run_dir)
    write_sheet(out, picked, predictor.class_names, [(one.guess, one.confidence) for one in picks])
    if source is not None:
        _show_doubts(predictor, source, doubtful)
    print(f"Wrote {len(picks)} images to {out}, the most useful first.")
    print(f"Fill in its column 'label', all or in part, or open {page_of(out)}.")
    print(f"The classes are {some_of(predictor.class_names, _CLASSES_SHOWN)}.")
    print(_next_step(predictor, out), flush=True)


def _source_of(predictor: StoredModel) -> ImageSet | None:
    try:
        source = open_run_data(predictor.run_dir, predictor.description, {}).splits.source
    except (InputError, DataError) as error:
        cause = str(error).partition(" If the data has moved")[0]  # that names the flags of `report`
        _log.warning("The source's labels are not checked, since its images are not at hand. %s", cause)
        return None
    if not len(source):
        _log.warning("The source's labels are not checked, since this run had no source images.")
    return source if len(source) else None


def _show_doubts(predictor: StoredModel, source: ImageSet, file: Path | None) -> None:
    sampled = file is None and len(source) > BLOCK
    checked = source.subset(np.argsort(source.content_ids)[:BLOCK]) if sampled else source
    doubts = doubtful_labels(predictor, checked)
    among = f"a sample of {len(checked):,}" if sampled else f"{len(checked):,}"
    print(f"{len(doubts):,} of {among} source labels look wrong{':' if doubts else '.'}")
    for one in doubts[:_DOUBTS_SHOWN]:
        print(f"  {plain(one.name)}: labelled {plain(one.label)}, looks like {plain(one.likelier)}")
    if file:
        rows = ([*map(as_text, (one.name, one.label, one.likelier)), f"{one.doubt:.2f}", ""] for one in doubts)
        write_table(file, DOUBT_HEADER, rows)
        print(f"  All are in {file}.")
    elif sampled or len(doubts) > _DOUBTS_SHOWN:
        print("  --doubtful FILE.csv lists all.")


def _next_step(predictor: StoredModel, out: Path) -> str:
    run, sheet, method = predictor.run_dir.absolute(), str(out.absolute()), predictor.description.method
    config = None
    with suppress(InputError):
        config = stored_config(run) if (run / CONFIG).is_file() else None
    if config is None or not (method in _TAKE_LABELLED or is_users_method(method)):
        why = f"{method} learns nothing from such labels, but adapt and unified do. " if config else ""
        return f"{why}Then train with them:\n  conceptshift adapt SOURCE TARGET --data.labelled {shlex.quote(sheet)}"
    data = config.data
    earlier = [data.labelled] if isinstance(data.labelled, str) else data.labelled or []
    if earlier := [name for name in earlier if name != sheet]:
        sheet = json.dumps([*earlier, sheet], ensure_ascii=False)
    folders = (run.with_name(f"{run.name}-labelled{f'-{number}' * (number > 1)}") for number in itertools.count(1))
    words = ["conceptshift", "train", "--config", str(run / CONFIG), "--data.labelled", sheet]
    words += ["--method", method] * is_users_method(method)
    words += ["--run_dir", str(next(folder for folder in folders if not folder.exists()))]
    command = shlex.join(words)
    with suppress(InputError):  # the run's relative paths start where it was trained
        trained_in = Path(predictor.metrics.get("working_directory", "."))
        if trained_in.is_dir() and not trained_in.samefile("."):
            command = f"cd {shlex.quote(str(trained_in))} && {command}"
    drawn = " They take the place of the run's drawn shots." if data.shots and not data.labelled else ""
    return f"Then train with them.{drawn}\n  {command}"
