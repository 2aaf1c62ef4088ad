"""A study's file, and the runs that it asks for."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from trainer.config import Config, NonNegativeInt, Section, section_name
from trainer.errors import InputError, nearest
from trainer.methods import is_users_method, method_files, source_digest
from trainer.plumbing.files import json_digest
from trainer.recipes.checking import flatten
from trainer.recipes.flags import flag_value
from trainer.recipes.loading import resolve
from trainer.recipes.text import RecipeReader
from trainer.storage.starting_files import starting_checksums

MOST_RUNS = 10_000
Seeds = Annotated[list[NonNegativeInt], Field(min_length=1)]


class Entry(Section):
    """A method, a task or a row: a name to show, and what it sets."""

    name: str
    method: str | None = None
    task: str | None = None
    recipe: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)
    seeds: Seeds | None = None
    paper: str = ""
    """The published figure, to stand beside ours."""

    def choices(self) -> dict[str, Any]:
        named = {"config": self.recipe, "task": self.task, "method": self.method}
        settings = flatten(self.settings).items()
        as_flags = {key: flag_value(key, value) if isinstance(value, str) else value for key, value in settings}
        return {key: value for key, value in named.items() if value} | as_flags


def _named(key: str) -> BeforeValidator:
    """A bare word is a method or a task, shown under its own name."""

    def entry(value: Any) -> Any:
        values = {key: value} if isinstance(value, str) else value
        return (
            {"name": section_name(str(values[key]))} | values if isinstance(values, dict) and key in values else values
        )

    return BeforeValidator(entry)


class Study(Section):
    methods: list[Annotated[Entry, _named("method")]] = Field(default_factory=list)
    tasks: list[Annotated[Entry, _named("task")]] = Field(default_factory=list)
    rows: list[Entry] = Field(default_factory=list)
    """In place of methods and tasks, for runs that form no grid."""
    seeds: Seeds = Field(default_factory=lambda: [0])
    recipe: str | None = None
    """One preset for every run. Without it, each method takes its own for the task."""
    settings: dict[str, Any] = Field(default_factory=dict)
    columns: dict[str, str] = Field(default_factory=lambda: {"Accuracy %": "target.accuracy"}, min_length=1)
    """Title to a dotted key of metrics.json. With "%" in it the value is shown times 100; with "ms", times 1,000."""
    protocol: str = ""
    """How these runs differ from the published ones. It stands under the table."""

    @model_validator(mode="after")
    def _is_one_table(self) -> Self:
        if bool(self.rows) == bool(self.methods):
            raise ValueError("give either methods, with their tasks, or rows")
        for group in (self.lines, self.tasks):
            if twice := [name for name, count in Counter(entry.name for entry in group).items() if count > 1]:
                raise ValueError(f"{twice[0]} stands twice; give each a name of its own")
        seeds = [self.seeds, *(entry.seeds for entry in (*self.lines, *self.tasks) if entry.seeds)]
        if any(len(set(some)) < len(some) for some in seeds):
            raise ValueError("a seed stands twice, which would understate the spread")
        if len(self.lines) * len(self.tasks or [None]) * max(map(len, seeds)) > MOST_RUNS:
            raise ValueError(f"it has over {MOST_RUNS:,} runs; divide it")
        return self

    @property
    def lines(self) -> list[Entry]:
        return self.rows or self.methods


@dataclass(frozen=True)
class Job:
    row: str
    task: str
    seed: int
    given: dict[str, Any]
    """As flags would give them."""
    config: Config

    @property
    def folder(self) -> Path:
        return Path(self.config.run_dir)

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.row, self.task, f"seed {self.seed}"]))


def read_study(file: Path) -> Study:
    try:
        return Study.model_validate(RecipeReader().document(file) or {})
    except ValidationError as error:
        fault = error.errors()[0]
        place, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ") + "."
        if fault["type"] == "extra_forbidden":
            known = (Study if len(fault["loc"]) == 1 else Entry).model_fields
            cause = f"there is no such key.{nearest(str(fault['loc'][-1]), known)} A run's go under `settings`."
        raise InputError(f"{file}: {place + ': ' if place else ''}{cause}") from None


def plan(study: Study, file: Path, runs: Path, data_root: Path | None) -> Iterator[Job]:
    """Seed by seed, so that a study that is cut short has every cell."""
    shared = Entry(name="", recipe=study.recipe, settings=study.settings).choices()
    cells = [(row, task) for task in study.tasks or [Entry(name="")] for row in study.lines]
    for turn in range(max(len(row.seeds or task.seeds or study.seeds) for row, task in cells)):
        for row, task in cells:
            for seed in (row.seeds or task.seeds or study.seeds)[turn : turn + 1]:
                # The seed also picks the few-shot images, so that the spread includes the luck of that draw.
                given = {"data.split_seed": seed} | _meant_for(row, shared | task.choices(), study) | row.choices()
                if taken := given.keys() & {"seed", "run_dir"}:
                    raise InputError(f"{file}: the study sets each run's {min(taken)}. Use `seeds` and --runs.")
                given |= {"seed": seed} | ({"data.root": str(data_root)} if data_root else {})
                if "config" in given and (beside := file.parent / str(given["config"])).is_file():
                    given["config"] = str(beside)
                try:
                    config = resolve(given)
                except InputError as error:
                    raise InputError(f"{file}, {' on '.join(filter(None, [row.name, task.name]))}: {error}") from None
                config.run_dir = str(runs / _folder_name(config))
                yield Job(row.name, task.name, seed, given | {"run_dir": config.run_dir}, config)


def _meant_for(row: Entry, shared: dict[str, Any], study: Study) -> dict[str, Any]:
    """Without the settings of other rows' methods, which this row's run would warn of or could not know."""
    methods = {line.name: str((shared | line.choices()).get("method", "")) for line in study.lines}
    groups = {section_name(method) for method in methods.values() if is_users_method(method)}
    others = groups - {section_name(methods[row.name]), *method_files()}
    if methods[row.name] in method_files():  # a user's method may inherit a shipped one's settings
        others |= set(methods.values()) - {methods[row.name]}
    return {key: value for key, value in shared.items() if key.partition(".")[0] not in others}


def _folder_name(config: Config) -> str:
    """Named by what is trained: studies share runs, and an edited study or method never shows an old result."""
    settings = config.model_dump(mode="json", exclude_defaults=True, exclude={"run_dir"})
    settings["source"] = source_digest(config.method)
    settings |= {"files": files} if (files := starting_checksums(config)) else {}
    domains = (Path(str(name)).stem[-24:] for name in (config.data.source, config.data.target) if name)
    words = [section_name(config.method), *domains, f"seed{config.seed}", json_digest(settings)[:10]]
    return re.sub(r"[^\w-]", "_", "-".join(words))
