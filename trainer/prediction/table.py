"""Writes predictions as a CSV file that a spreadsheet opens safely, from one process or several."""

import codecs
import contextlib
import csv
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from data_shards.loose import find_each_once
from data_shards.progress import progress
from trainer.errors import InputError
from trainer.features.computing import fastest_precision
from trainer.plumbing.files import as_text, json_digest
from trainer.prediction.guarantees import Guarantees, Tally
from trainer.prediction.model import Answered, StoredModel
from trainer.storage.outputs import check_is_no_input, check_output, output

_log = logging.getLogger(__name__)
_COLUMNS = ("path", "label", "confidence")
_HEADER_START = ",".join(_COLUMNS).encode()
_Part = tuple[list[list[str]], list[str], Tally]
"""A batch's rows, why its other images have none, and its sums."""


def write_predictions(
    predictor: StoredModel,
    paths: Sequence[Path],
    out: Path,
    unfamiliar: bool = False,
    max_error: float | None = None,
    coverage: float | None = None,
    precision: str = "auto",
) -> int:
    """Returns how many images could not be read; each is reported and has no row.

    Under a launcher all ranks call this and the first writes. The batches are those of one rank, dealt out in turn.
    """
    guarantees, files = Guarantees(predictor, max_error, coverage), find_each_once(paths)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    check_is_no_input(out, [*paths, *(file for file in files if isinstance(file, Path))])
    check_output(out, _HEADER_START)
    batches = predictor.in_batches(files)
    precision = _arithmetic(predictor, precision, bool(guarantees.columns))
    own = (_part(batch, guarantees) for batch in predictor.answer_batches(batches[rank::ranks], unfamiliar, precision))
    with _meeting(ranks, [predictor.description.weights_sha256, list(map(str, files))]):
        parts = _from_all_ranks(own, ranks, len(batches))
        if rank == 0:
            return _write(predictor, parts, len(files), out, unfamiliar, guarantees)
        for _ in parts:
            pass
    return 0


def _arithmetic(predictor: StoredModel, asked: str, is_guaranteed: bool) -> str:
    if asked == "bf16" and is_guaranteed:
        raise InputError("An audit's guarantees rest on the answers in float32. Leave --precision bf16 out.")
    if asked != "auto":
        return asked
    is_quick = predictor.device.type == "cuda" and fastest_precision(predictor.device) == "bf16"
    return "bf16" if is_quick and predictor.description.stored_features and not is_guaranteed else "fp32"


def _write(
    predictor: StoredModel, parts: Iterator[_Part], total: int, out: Path, unfamiliar: bool, guarantees: Guarantees
) -> int:
    columns, unreadable, tally = (*_COLUMNS, *guarantees.columns, *["unfamiliar"] * unfamiliar), 0, Tally()
    concepts = [f"concept {name}" if name in columns else name for name in predictor.concept_names]
    with output(out, _HEADER_START) as stream, progress("images", total) as advance:
        table = csv.writer(codecs.getwriter("utf-8")(stream, "backslashreplace"))
        table.writerow([*columns, *map(as_text, concepts)])
        for rows, errors, sums in parts:
            tally += sums
            table.writerows(rows)
            for error in errors:
                _log.warning("%s", error)
            unreadable += len(errors)
            advance(len(rows) + len(errors))
        if unreadable == total:
            raise InputError(f"No image could be read, so {out} was not written.")
    skipped = f"; {unreadable} could not be read" if unreadable else ""
    _log.info("Wrote %d predictions to %s%s.", total - unreadable, out, skipped)
    guarantees.say(tally)
    predictor.warn_if_poor()
    return unreadable


def _part(batch: Answered, guarantees: Guarantees) -> _Part:
    rows, (cells, tally) = [], guarantees.cells(batch)
    for row, (file, answer) in enumerate(zip(batch.pictures, batch.answers, strict=True)):
        values = answer.confidence, *batch.unfamiliar[row : row + 1], *answer.concepts.values()
        confidence, *others = (f"{value:.6f}" for value in values)
        rows.append([as_text(str(file)), as_text(answer.label), confidence, *map(as_text, cells[row]), *others])
    return rows, list(map(str, batch.unreadable)), tally


@contextlib.contextmanager
def _meeting(ranks: int, work: Any) -> Iterator[None]:
    if ranks == 1:
        yield
        return
    dist.init_process_group("gloo")  # only text is exchanged
    try:
        digests: list[Any] = [None] * ranks
        dist.all_gather_object(digests, json_digest(work))
        if len(set(digests)) > 1:
            raise InputError("The ranks see different images or models. Put both where every node can read them.")
        yield
    finally:
        dist.destroy_process_group()


def _from_all_ranks(own: Iterator[_Part], ranks: int, batches: int) -> Iterator[_Part]:
    """In the batches' order, on the first rank. The others get nothing."""
    if ranks == 1:
        yield from own
        return
    for part in itertools.islice(itertools.chain(own, [([], [], Tally())]), -(-batches // ranks)):
        parts: list[Any] | None = [None] * ranks if dist.get_rank() == 0 else None
        dist.gather_object(part, parts)
        yield from parts or ()
