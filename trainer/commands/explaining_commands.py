"""The sub-commands that explain a trained model. Heavy imports wait until one runs."""

import argparse
import dataclasses
import functools
from pathlib import Path
from typing import Any

from trainer.commands.model_arguments import (
    add_data_options,
    add_model_command,
    load,
    open_set,
    read_pairs,
    say_written,
    show,
)


def add_explaining_commands(commands: Any) -> None:
    add = functools.partial(add_model_command, commands)
    explain = add("explain", _explain, "show what each concept gives to an image's class, as JSON")
    explain.add_argument("image", type=Path)
    explain.add_argument("--label", help="explain this class in place of the predicted one")
    explain.add_argument(
        "--like",
        metavar="DATA",
        nargs="+",
        default=[],
        help="add these sets' best examples of the most relevant concept",
    )

    add_data_options(explain)

    intervene = add("intervene", _intervene, "set concepts by name and show the answer before and after, as JSON")
    intervene.add_argument("image", type=Path)
    intervene.add_argument(
        "settings", metavar="CONCEPT=VALUE", nargs="+", help="yes, no, a number, or a column's value"
    )

    locate = add("locate", _locate, "draw where in an image the concepts that decided its class are")
    locate.add_argument("image", type=Path)
    locate.add_argument("--out", type=Path, required=True, help="the PNG file to write")
    locate.add_argument("--concept", action="append", default=[], help="show this one instead; may be repeated")

    report = add("report", _report, "write one HTML file that explains the model and works offline")
    report.add_argument("--out", type=Path, required=True, help="the HTML file to write")
    for setting in ("root", "source", "target", "test", "concepts"):
        report.add_argument(f"--{setting}", help=f"in place of the run's data.{setting}")


def _explain(arguments: argparse.Namespace) -> None:
    model = load(arguments)
    explanation = model.explain(arguments.image, arguments.label)
    result = dataclasses.asdict(explanation)
    if arguments.like:
        sets = {spec: open_set(model, arguments, spec) for spec in arguments.like}
        result["prototypes"] = {spec: model.prototypes(sets[spec])[explanation.most_relevant] for spec in sets}
    show(result)


def _intervene(arguments: argparse.Namespace) -> None:
    read_pairs(arguments.settings, "CONCEPT=VALUE", str.rpartition)
    model = load(arguments)

    def split(word: str, sign: str) -> tuple[str, str, str]:
        """A concept's name may hold the sign, and so may a column's value."""
        return parts if (parts := word.partition(sign))[0] in model.categories else word.rpartition(sign)

    after = model.intervene(arguments.image, read_pairs(arguments.settings, "CONCEPT=VALUE", split))
    show({"before": model.predict(arguments.image)[0], "after": after})


def _locate(arguments: argparse.Namespace) -> None:
    load(arguments).locate(arguments.image, arguments.out, arguments.concept)
    say_written(arguments.out)


def _report(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in ("root", "source", "target", "test", "concepts")}
    changes = {name: value for name, value in given.items() if value is not None}
    load(arguments).report(arguments.out, **changes)
    say_written(arguments.out)
