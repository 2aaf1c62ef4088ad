"""Draws the kernel benchmark: a panel for each case that has peers."""

import math
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.speed.kernels_cases import FALLBACK, FLOOR, OURS

COLUMNS = 3


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    panels: dict[str, list[dict[str, Any]]] = {}
    for row in rows:
        panels.setdefault(f"{row['case']}, {row['dtype']}", []).append(row)
    panels = {title: members for title, members in panels.items() if len(members) > 2}
    lines = math.ceil(len(panels) / COLUMNS)
    figure = Figure(figsize=(15, 2.6 * lines + 0.4), layout="constrained")
    figure.suptitle(
        f"Forward plus backward, median time and multiple of ours. Shorter is better. {rows[0]['hardware']}"
    )
    for index, (title, members) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(lines, COLUMNS, index), title, members)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_panel(axes: Axes, title: str, rows: list[dict[str, Any]]) -> None:
    rows = sorted(rows, key=lambda row: -row["median_ms"])
    colours = [{OURS: "#1f6fb4", FALLBACK: "#9cc3e6", FLOOR: "#222222"}.get(row["provider"], "#b5b5b5") for row in rows]
    bars = axes.barh([row["provider"] for row in rows], [row["median_ms"] for row in rows], color=colours)
    labels = [f"{float(format(row['median_ms'], '.3g')):,g} ms, {row['times_ours']:.2f}x" for row in rows]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_title(title, loc="right", fontsize=11, fontweight="bold")
    axes.set(xlim=(0, 1.6 * rows[0]["median_ms"]), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
