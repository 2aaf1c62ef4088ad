"""`locate`: one picture of where the concepts that decided an image's class are."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from trainer.errors import InputError
from trainer.explain.concept_maps import Trace
from trainer.explain.lettering import fonts_for, wrapped
from trainer.explain.overlay import fitted, overlay, seen_box
from trainer.prediction.model import Answer, Picture, StoredModel
from trainer.storage.outputs import check_output, output

_log = logging.getLogger(__name__)
# In pixels.
_SIDE, _GAP, _LINE, _DPI = 360, 16, 22, 100
_COLUMNS, _LETTERS_IN_A_LINE, _MOST_LINES = 4, 34, 4
_INK, _GREY = "#1d2430", "#5a6474"
_PNG = b"\x89PNG"
_LEGEND = "Outlined: what speaks most for the concept, up to a fifth of the image."


@dataclass(frozen=True)
class _Panel:
    picture: Image.Image
    title: str
    note: str


def locate(
    predictor: StoredModel, image: Picture, out: Path | None = None, concepts: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Each concept's map, float32 [size, size] from 0 to 1 over the model's view. By default the deciding ones'."""
    if not predictor.model.class_reads_concepts:
        raise InputError(
            f"A {predictor.description.method} model does not decide through concepts, so it has none to locate. "
            "Train one that does, with `conceptshift adapt` or --method unified."
        )
    columns = [predictor.concept_column(name) for name in ([concepts] if isinstance(concepts, str) else concepts)]
    pixels = predictor.pixels(image)
    if out is not None:
        _check_out(out, image)
    trace = Trace.of(predictor.model, pixels.to(predictor.device))
    maps = {predictor.concept_names[column]: trace.map_of(column) for column in columns or trace.deciding_concepts()}
    if out is not None:
        picture = predictor.picture(image)
        with warnings.catch_warnings():  # `_write` says it once, and what to do
            warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
            _write(_panels(predictor, picture, predictor.answers(trace.prediction)[0], maps), out)
    return maps


def _check_out(out: Path, image: Picture) -> None:
    if out.is_dir():
        raise InputError(f"--out: {out} is a folder. Name a PNG file.")
    original = image if isinstance(image, str | os.PathLike) else getattr(image, "filename", "")
    if original and out.exists() and Path(original).exists() and out.samefile(original):
        raise InputError(f"--out: {out} is the image itself. Name another PNG file.")
    if out.suffix.lower() not in ("", ".png"):
        raise InputError(f"--out: the picture is a PNG, so {out} has the wrong ending. Name a .png file.")
    check_output(out, _PNG)


def _panels(predictor: StoredModel, image: Image.Image, answer: Answer, maps: dict[str, np.ndarray]) -> list[_Panel]:
    is_cropped = not np.array_equal(seen_box(image, predictor.view), [0, 0, 1, 1])
    note = f"The model's answer, {answer.confidence:.0%} sure" + "; it crops the edges" * is_cropped
    panels, suggestions = [_Panel(fitted(image, _SIDE), answer.label, note)], predictor.suggested_names
    for name, concept_map in maps.items():
        value = answer.concepts[name]
        if not predictor.model.concepts_are_probabilities:
            note = f"Activation {value:.2f}"
        else:
            note = f"Present ({value:.0%})" if value >= 0.5 else f"Absent ({value:.0%}); what comes nearest"
        if not concept_map.any():
            note = f"{note.partition(';')[0]}; no part stands out"
        title = f"{name} (suggested: {suggestions[name].name})" if name in suggestions else name
        panels.append(_Panel(overlay(image, predictor.view, concept_map, _SIDE), title, note))
    return panels


def _write(panels: list[_Panel], out: Path) -> None:
    titles = [wrapped(panel.title, _LETTERS_IN_A_LINE, _MOST_LINES) for panel in panels]
    families, missing = fonts_for("Aa" + "".join(line for lines in titles for line in lines))
    if missing:
        _log.warning(
            "No installed font has %s, so boxes stand in. Install one, such as Noto Sans. The titles are: %s",
            *(" ".join(sorted(missing)[:10]), "; ".join(repr(panel.title) for panel in panels)),
        )
    heading = _LINE * (max(map(len, titles)) + 1) + _GAP // 2
    pitch = _SIDE + _GAP, heading + panels[0].picture.height + _GAP
    width = _GAP + pitch[0] * min(len(panels), _COLUMNS)
    height = _GAP + pitch[1] * math.ceil(len(panels) / _COLUMNS) + _LINE
    figure = Figure((width / _DPI, height / _DPI), _DPI, facecolor="white")

    def write(text: str, left: int, baseline: int, size: float, colour: str, room: int = _SIDE) -> None:
        place = left / width, 1 - baseline / height
        line = figure.text(*place, text, size=size, color=colour, family=families, parse_math=False, usetex=False)
        line.set_fontsize(size * room / max(room, line.get_window_extent().width))  # capitals are wide

    for number, (panel, lines) in enumerate(zip(panels, titles, strict=True)):
        left = _GAP + pitch[0] * (number % _COLUMNS)
        top = _GAP + pitch[1] * (number // _COLUMNS) + heading
        for above, line in enumerate(reversed(lines), 1):
            write(line, left, top - _GAP // 2 - _LINE * above, 12.5, _INK)
        write(panel.note, left, top - _GAP // 2, 9.5, _GREY)
        figure.figimage(np.asarray(panel.picture), left, height - top - panel.picture.height, origin="upper")
    write(_LEGEND, _GAP, height - _GAP, 9.5, _GREY, room=width)
    described = "\n".join(f"{panel.title}: {panel.note}" for panel in panels).encode(errors="replace").decode()
    with output(out, _PNG) as stream:
        figure.savefig(stream, format="png", dpi=_DPI, metadata={"Description": described})
