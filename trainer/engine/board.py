"""TensorBoard's richer pages: hyperparameters, concept histograms, galleries and the projector."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from trainer.evaluation.outputs import Samples
from trainer.evaluation.prototypes import Strongest, thumbnail

_MOST_CONCEPTS, _PER_DOMAIN, _PROJECTED = 24, 5, 256
_BINS: Any = 30  # NumPy's own choice has no bound where a few values lie far out
_SIDE, _CAPTION = 48, 190
_COMPARED = ("loss/total", "target/accuracy", "validation/accuracy", "development/accuracy", "speed/images_per_second")


def log_settings(writer: SummaryWriter, settings: Mapping[str, Any]) -> None:
    """Written into the run's own event file, so that the HParams page shows the run's own curves."""
    values = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
    for summary in hparams(values, dict.fromkeys(_COMPARED)):
        writer._get_file_writer().add_summary(summary)


def log_concepts(writer: SummaryWriter, step: int, samples: Samples, concept_names: Sequence[str]) -> None:
    shown = concept_names[:_MOST_CONCEPTS]
    for domain, (_, outputs) in samples.items():
        for column, name in enumerate(shown):
            writer.add_histogram(f"concepts_{domain}/{name}", outputs.concepts[:, column], step, bins=_BINS)
    writer.add_image("prototypes", np.asarray(_gallery(samples, shown)), step, dataformats="HWC")
    _project(writer, step, samples)


def _gallery(samples: Samples, names: Sequence[str]) -> Image.Image:
    block, line = (_PER_DOMAIN + 0.5) * _SIDE, _SIDE + 2
    sheet = Image.new("RGB", (int(_CAPTION + block * len(samples)), 20 + line * len(names)), "white")
    draw = ImageDraw.Draw(sheet)
    for column, name in enumerate(names):
        draw.text((4, 20 + column * line + _SIDE // 3), name[:32], fill="black")
    for number, (domain, (images, outputs)) in enumerate(samples.items()):
        left = int(_CAPTION + number * block)
        draw.text((left, 4), domain, fill="black")
        strongest = Strongest(_PER_DOMAIN, len(names))
        strongest.add(outputs.concepts[:, : len(names)], np.arange(len(images)))
        for (place, column), row in np.ndenumerate(strongest.rows):
            sheet.paste(thumbnail(images, int(row), _SIDE), (left + place * _SIDE, 20 + column * line))
    return sheet


def _project(writer: SummaryWriter, step: int, samples: Samples) -> None:
    class_names = next(iter(samples.values()))[0].class_names
    vectors, rows, sprites = [], [], []
    for domain, (images, outputs) in samples.items():
        for row in range(min(len(images), _PROJECTED)):
            vectors.append(outputs.concepts[row])
            rows.append([domain, " ".join(class_names[outputs.probabilities[row].argmax()].split())])
            sprites.append(np.asarray(thumbnail(images, row, 32)))
    pictures = torch.from_numpy(np.stack(sprites)).permute(0, 3, 1, 2) / 255
    writer.add_embedding(np.stack(vectors), rows, pictures, step, "concepts", metadata_header=["domain", "predicted"])
