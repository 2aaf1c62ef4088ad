"""The sub-commands that explain a trained model. Heavy imports wait until one runs."""

import argparse
import functools
import itertools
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

_DATA_SETTINGS = ("root", "source", "target", "test", "concepts")


def add_explaining_commands(commands: Any) -> None:
    add = functools.partial(add_model_command, commands)
    explain = add("explain", _explain, "show what each concept gives to an image's class")
    explain.add_argument("image", type=Path, help="an image, or a folder of them")
    explain.add_argument("--label", help="explain this class in place of the predicted one")
    explain.add_argument(
        "--like",
        metavar="DATA",
        nargs="+",
        default=[],
        help="add these sets' best examples of the most relevant concept",
    )

    add_data_options(explain)

    intervene = add("intervene", _intervene, "set concepts by name and show the answer before and after")
    intervene.add_argument("image", type=Path)
    intervene.add_argument(
        "settings", metavar="CONCEPT=VALUE", nargs="+", help="yes, no, a number, or a column's value"
    )

    for command in (explain, intervene):
        command.add_argument("--json", action="store_true", help="print every figure, for a program")

    locate = add("locate", _locate, "draw where in an image the concepts that decided its class are")
    locate.add_argument("image", type=Path)
    locate.add_argument("--out", type=Path, required=True, help="the PNG file to write")
    locate.add_argument("--concept", action="append", default=[], help="show this one instead; may be repeated")

    edit = add("edit", _edit, "make a new run that relies neither on some concepts nor on stand-ins for them")
    edit.add_argument("--remove", metavar="CONCEPT", nargs="+", action="extend", required=True, help="their names")
    edit.add_argument("--out", type=Path, required=True, help="the new run's folder")

    report = add("report", _report, "write one HTML file that explains the model and works offline")
    report.add_argument("--out", type=Path, required=True, help="the HTML file to write")
    for command, setting in itertools.product((edit, report), _DATA_SETTINGS):
        command.add_argument(f"--{setting}", help=f"in place of the run's data.{setting}")


def _explain(arguments: argparse.Namespace) -> None:
    from trainer.commands.terminal import print_examples, print_explanation

    model = load(arguments)
    found = model.explain(arguments.image, arguments.label)
    prototypes = {spec: model.prototypes(open_set(model, arguments, spec)) for spec in arguments.like}
    results = []
    for explanation in found if isinstance(found, list) else [found]:
        examples = {spec: own[explanation.most_relevant] for spec, own in prototypes.items()}
        if arguments.json:
            result = (
                {"path": explanation.subject.name} | vars(explanation) | ({"prototypes": examples} if examples else {})
            )
            results.append({key: value for key, value in result.items() if key != "subject"})
            continue
        print_explanation(explanation)
        for spec, own in examples.items():
            print_examples(explanation.most_relevant, spec, [example.name for example in own])
    if arguments.json:
        show(results if isinstance(found, list) else results[0])


def _intervene(arguments: argparse.Namespace) -> None:
    from trainer.commands.terminal import print_intervention

    read_pairs(arguments.settings, "CONCEPT=VALUE", str.rpartition)
    model = load(arguments)

    def split(word: str, sign: str) -> tuple[str, str, str]:
        """A concept's name may hold the sign, and so may a column's value."""
        return parts if (parts := word.partition(sign))[0] in model.categories else word.rpartition(sign)

    after = model.intervene(arguments.image, read_pairs(arguments.settings, "CONCEPT=VALUE", split))
    (before,) = model.predict(arguments.image)
    if arguments.json:
        show({"before": before, "after": after})
    else:
        print_intervention(before, after, model.model.concepts_are_probabilities)


def _locate(arguments: argparse.Namespace) -> None:
    load(arguments).locate(arguments.image, arguments.out, arguments.concept)
    say_written(arguments.out)


def _edit(arguments: argparse.Namespace) -> None:
    from trainer.commands.in_python import train_in_this_process
    from trainer.commands.terminal import print_edit

    model = load(arguments)

    from trainer.explain.editing import edit

    print_edit(
        edit(
            model,
            arguments.remove,
            arguments.out,
            lambda settings: train_in_this_process([settings]),
            _moved_data(arguments),
        )
    )


def _moved_data(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in _DATA_SETTINGS if (value := getattr(arguments, name)) is not None}


def _report(arguments: argparse.Namespace) -> None:
    load(arguments).report(arguments.out, **_moved_data(arguments))
    say_written(arguments.out)
