"""`conceptshift demo`: trains the embedded task, shows some of its answers, and ends with a report."""

import os
import sys
import webbrowser
from pathlib import Path

from PIL import Image
from rich.table import Table
from rich.text import Text

from data_shards.errors import quietly
from trainer.commands.terminal import console
from trainer.config import Config
from trainer.explain.predictor import Predictor

_SIDE = 16
_NEXT = "Next, on your own images, with a folder for each class in `labelled`: conceptshift adapt labelled new"


@quietly()  # the run has just said what its data holds
def show_demo(config: Config) -> None:
    model, out = Predictor.open(config.run_dir, method=config.method), console()
    model.report(report := Path(config.run_dir, "report.html"))
    if out.color_system and out.encoding.startswith("utf") and config.data.test:
        images = model.image_set(config.data.test, root=Path(config.data.root))
        images = images.subset(range(min(len(images), max(1, min(6, out.width // (_SIDE + 2))))))
        table = Table.grid(padding=(0, 2, 0, 0))
        table.add_row(*(_blocks(images.image(row)) for row in range(len(images))))
        table.add_row(*(f"{answer.label} ({answer.confidence:.0%})" for answer in model.predict(images)))
        out.print("\nImages of the new domain, and the model's answers:", table, "")
    print(f"The report: {report.absolute().as_uri()}\n{_NEXT}")
    # Without a desktop, a text browser would take the terminal over.
    if out.is_terminal and (sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        webbrowser.open(report.absolute().as_uri())


def _blocks(image: Image.Image) -> Text:
    """A character is two pixels high."""
    data = image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS).tobytes()
    colours = [f"#{data[start : start + 3].hex()}" for start in range(0, len(data), 3)]
    lines = [
        Text.assemble(*(("▀", f"{colours[top + x]} on {colours[top + _SIDE + x]}") for x in range(_SIDE)))
        for top in range(0, len(colours), 2 * _SIDE)
    ]
    return Text("\n").join(lines)
