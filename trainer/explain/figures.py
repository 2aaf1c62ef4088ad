"""The report's pictures, as data URLs. Users' names stay in the HTML around them, where any script can show."""

import base64
import io
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from data_shards import ImageSet
from trainer.evaluation.prototypes import thumbnail

COLOURS = {"source": "#2563a8", "target": "#d9741a"}
_ORDERS = {"random": "in random order", "by_group": "group by group", "least_certain_first": "least certain first"}


def picture_url(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "JPEG", quality=88)
    return _url(stream, "jpeg")


def small_picture_url(image: Image.Image) -> str:
    """For the many thumbnails, where it takes half of JPEG's bytes."""
    stream = io.BytesIO()
    image.save(stream, "WEBP", quality=75, method=2)
    return _url(stream, "webp")


def caption_of(images: ImageSet, row: int) -> dict[str, Any]:
    label = images.labels[row]
    return {"file": images.name(row), "truth": images.class_names[label] if label >= 0 else None}


def thumbnail_of(images: ImageSet, row: int, side: int) -> dict[str, Any]:
    return caption_of(images, row) | {"url": small_picture_url(thumbnail(images, row, side))}


def figure_url(figure: Figure) -> str:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=130)
    return _url(stream, "png")


def _url(stream: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def domain_map(points: tuple[np.ndarray, np.ndarray], predicted: tuple[np.ndarray, np.ndarray]) -> Figure:
    figure = Figure((9, 4.2), layout="constrained")
    by_domain, by_class = figure.subplots(1, 2)
    for (domain, colour), (x, y) in zip(COLOURS.items(), (part.T for part in points), strict=True):
        by_domain.scatter(x, y, s=8, color=colour, alpha=0.6, linewidths=0, label=domain)
    by_domain.legend(markerscale=2.5, loc="upper right")
    labels = np.concatenate(predicted)
    palette, count = ("tab10", 10) if labels.max() < 10 else ("tab20", 20)
    x, y = np.concatenate(points).T
    by_class.scatter(x, y, s=8, c=labels % count, cmap=palette, vmin=0, vmax=count - 1, linewidths=0)
    for axes, title in ((by_domain, "Coloured by domain"), (by_class, "Coloured by predicted class")):
        axes.set(xticks=[], yticks=[], title=title)
    return figure


def draw_curves(axes: Any, interventions: dict[str, Any], measure: str) -> None:
    for order, curve in interventions["curves"].items():
        axes.plot(interventions["shares"], curve[measure], marker="o", markersize=3, label=_ORDERS[order])
    axes.set(xlabel="Share of concepts corrected", ylabel=measure.replace("_", " ").capitalize())
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")


def intervention_figure(interventions: dict[str, Any]) -> Figure:
    figure = Figure((9, 3.4), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2), ("class_accuracy", "concept_accuracy"), strict=True):
        draw_curves(axes, interventions, measure)
    return figure


def confusion_figure(shares: np.ndarray) -> Figure:
    figure = Figure((6.5, 5.5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), format=PercentFormatter(1))
    axes.set(xlabel="Predicted class (number)", ylabel="True class (number)")
    return figure
