"""A study's figures: each run's in CSV, and their means and spreads in Markdown and LaTeX."""

import csv
import io
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from trainer.errors import nearest
from trainer.plumbing.files import as_text
from trainer.recipes.checking import flatten
from trainer.storage.run_folder import read_metrics
from trainer.studies.plan import Job, Study
from trainer.studies.running import is_finished

Table = list[list[str]]
"""Its first row holds the titles."""
_log = logging.getLogger(__name__)


class Results:
    def __init__(self, study: Study, jobs: Sequence[Job]) -> None:
        self.study, self.jobs = study, jobs
        self.finished = [(job, flatten(read_metrics(job.folder))) for job in jobs if is_finished(job)]
        known = {key for _, metrics in self.finished for key, value in metrics.items() if _is_number(value)}
        for title, key in study.columns.items():
            if known and key not in known:
                hint = " It needs data.test." if key == "target.accuracy" else nearest(key, known)
                _log.warning("No run has the number %s, so the column %r is empty.%s", key, title, hint)

    def csv(self) -> str:
        text = io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["row", "task", "recipe", "seed", *map(as_text, self.study.columns), "run"])
        for job, metrics in self.finished:
            names = map(as_text, (job.row, job.task, str(job.given.get("config", ""))))
            values = (self._value(metrics, title) for title in self.study.columns)
            table.writerow([*names, job.seed, *(v and float(f"{v:.6g}") for v in values), as_text(job.folder.name)])
        return text.getvalue()

    def markdown(self) -> str:
        parts = []
        for caption, table in self._tables():
            titles, *rows = ([_plain_markdown(cell) for cell in row] for row in table)
            parts += [f"**{_plain_markdown(caption)}**"] * bool(caption)
            parts.append(tabulate(rows, titles, "pipe", disable_numparse=True, colalign=_alignment(titles)))
        return "\n\n".join([*parts, self._note(), self.study.protocol]).strip() + "\n"

    def latex(self) -> str:
        parts = [f"% Needs booktabs. {self._note()}"]
        for caption, (titles, *rows) in self._tables():
            body = tabulate(rows, titles, "latex_booktabs", disable_numparse=True, colalign=_alignment(titles))
            parts.append(f"% {' '.join(caption.split())}\n" * bool(caption) + body.replace("±", r"$\pm$"))
        return "\n\n".join(parts) + "\n"

    def _note(self) -> str:
        whole = len(self.finished) == len(self.jobs)
        lacking = "" if whole else f" Only {len(self.finished)} of {len(self.jobs)} runs are finished."
        return f"Means and standard deviations over the seeds.{lacking}{differing_protocols(self.study, self.jobs)}"

    def _tables(self) -> list[tuple[str, Table]]:
        """With tasks, one for each of the study's columns. The published figures are of the first."""
        if self.study.tasks:
            (first, table), *others = ((title, self._by_task(title)) for title in self.study.columns)
            return [(first, self._with_paper(table)), *others]
        table = [["", "Seeds", *self.study.columns]]
        for row in self.study.lines:
            cells = (_cell(self._by_seed(row.name, "", title).values(), title) for title in self.study.columns)
            table.append([row.name, str(sum(job.row == row.name for job, _ in self.finished)), *cells])
        return [("", self._with_paper(table))]

    def _by_task(self, title: str) -> Table:
        tasks = [task.name for task in self.study.tasks]
        table = [["", *tasks, *["Mean"] * (len(tasks) > 1)]]
        for row in self.study.lines:
            found, cells = [self._by_seed(row.name, task, title) for task in tasks], []
            for task, values in zip(tasks, found, strict=True):
                wanted = sum((job.row, job.task) == (row.name, task) for job in self.jobs)
                short = f" ({len(values)} of {wanted})" if 0 < len(values) < wanted else ""
                cells.append(_cell(values.values(), title) + short)
            if len(tasks) > 1:  # a mean that left out a task would flatter or wrong the method
                seeds = set.intersection(*map(set, found))
                cells.append(_cell([statistics.mean(values[seed] for values in found) for seed in seeds], title))
            table.append([row.name, *cells])
        return table

    def _with_paper(self, table: Table) -> Table:
        papers = [row.paper for row in self.study.lines]
        return [[*row, paper] for row, paper in zip(table, ["Paper", *papers], strict=True)] if any(papers) else table

    def _by_seed(self, row: str, task: str, title: str) -> dict[int, float]:
        own = ((job.seed, metrics) for job, metrics in self.finished if (job.row, job.task) == (row, task))
        return {seed: value for seed, metrics in own if (value := self._value(metrics, title)) is not None}

    def _value(self, metrics: dict[str, Any], title: str) -> float | None:
        value = metrics.get(self.study.columns[title])
        return value * _unit(title)[0] if isinstance(value, int | float) else None


def differing_protocols(study: Study, jobs: Sequence[Job]) -> str:
    """A sentence, if a grid's methods have unequal means. Their own presets follow different papers."""
    seen = defaultdict(set)
    for job in jobs if study.methods else ():
        config, data = job.config, job.config.data
        protocol = {"target labels": (data.shots, data.labelled), "backbone": config.backbone, "steps": config.steps}
        for name, value in (protocol | {"image size": data.image_size}).items():
            seen[job.task, name].add(value)
    names = ", ".join(dict.fromkeys(name for (_, name), values in seen.items() if len(values) > 1))
    return names and f" The methods do not share a protocol: they differ in {names}."


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _unit(title: str) -> tuple[int, int]:
    """The factor on a column's values, and their decimals."""
    return (100, 1) if "%" in title else (1000, 0) if "ms" in title.split() else (1, 2)


def _cell(values: Iterable[float], title: str) -> str:
    if not (values := list(values)):
        return "-"
    (factor, digits), size = _unit(title), max(map(abs, values))
    if factor == 1 and 0 < size < 0.1:  # two significant digits
        digits = 1 - math.floor(math.log10(size))
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread}"


def _alignment(titles: Sequence[str]) -> list[str]:
    return ["left", *["right"] * (len(titles) - 1)]


def _plain_markdown(text: str) -> str:
    return re.sub(r"[\\`*<>\[\]|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
