"""Writes predictions as a CSV file that a spreadsheet opens safely."""

import codecs
import csv
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from data_shards import DataError, find_images
from trainer.errors import InputError
from trainer.files import as_text, written
from trainer.prediction import BATCH_SIZE, StoredModel

_log = logging.getLogger(__name__)
_COLUMNS = ("path", "label", "confidence")


@torch.no_grad()
def write_predictions(predictor: StoredModel, paths: Sequence[Path], out: Path, unfamiliar: bool = False) -> list[Path]:
    """Returns the images that could not be read; each is reported and has no row."""
    files = find_images(paths)
    if out.is_dir() or out.resolve() in {file.resolve() for file in files}:
        raise InputError(f"--out: {out} is a folder or one of the images. Name a CSV file.")
    columns = (*_COLUMNS, *["unfamiliar"] * unfamiliar)
    concepts = [f"concept {name}" if name in columns else name for name in predictor.concept_names]
    unreadable = []
    with written(out) as stream:
        table = csv.writer(codecs.getwriter("utf-8")(stream, "backslashreplace"))
        table.writerow([*columns, *map(as_text, concepts)])
        for start in range(0, len(files), BATCH_SIZE):
            pixels = {}
            for file in files[start : start + BATCH_SIZE]:
                try:
                    pixels[file] = predictor.pixels(file)
                except DataError as error:
                    _log.warning("%s", error)
                    unreadable.append(file)
            if not pixels:
                continue
            batch = torch.cat(list(pixels.values())).to(predictor.device)
            prediction, scores = (
                predictor.predict_with_unfamiliar(batch) if unfamiliar else (predictor.model(batch), [])
            )
            for row, (file, answer) in enumerate(zip(pixels, predictor.answers(prediction), strict=True)):
                values = answer.confidence, *scores[row : row + 1], *answer.concepts.values()
                numbers = (f"{value:.6f}" for value in values)
                table.writerow([as_text(str(file)), as_text(answer.label), *numbers])
        if len(unreadable) == len(files):
            raise InputError(f"No image could be read in {', '.join(map(str, paths))}, so {out} was not written.")
    skipped = f"; {len(unreadable)} could not be read" if unreadable else ""
    _log.info("Wrote %d predictions to %s%s.", len(files) - len(unreadable), out, skipped)
    return unreadable
