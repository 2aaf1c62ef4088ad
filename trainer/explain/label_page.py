"""One HTML file on which a person labels a sheet's images by keyboard, and which saves the same CSV file."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from data_shards import ImageSet
from trainer.plumbing.files import as_text, json_digest
from trainer.storage.outputs import output

_SIDE = 640


def write_page(out: Path, sheet: Path, table: Sequence[Sequence[str]], images: ImageSet, labels: Sequence[str]) -> None:
    """`table` is the sheet with its header. The page shows no cell of it, since a path may give the class away."""
    task = {
        "file": sheet.name,
        "table": table,
        "labels": [{"name": name, "cell": as_text(name)} for name in labels],
        "key": json_digest([table, images.content_ids.tolist(), labels]),
        "pictures": [_picture(images, row) for row in range(len(images))],
    }
    folder = FileSystemLoader(Path(__file__).with_name("templates"))
    page = Environment(loader=folder, autoescape=True, undefined=StrictUndefined).get_template("labelling.html")
    with output(out) as stream:
        stream.write(page.render(task=task).encode(errors="backslashreplace"))


def _picture(images: ImageSet, row: int) -> str:
    """The whole image, also where the model sees only its middle."""
    image, stream = images.image(row, (_SIDE, _SIDE)), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(stream, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
