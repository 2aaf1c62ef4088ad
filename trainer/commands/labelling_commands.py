"""The sub-commands that ask a person for labels: to improve a model, and to measure it."""

import argparse
import functools
from pathlib import Path
from typing import Any

import data_shards
from trainer.commands.model_arguments import DATA, add_data_options, add_model_command, load, open_set
from trainer.errors import InputError

_AUDIT_SIZE = 100


def add_labelling_commands(commands: Any) -> None:
    add = functools.partial(add_model_command, commands)
    suggest = add("suggest", _suggest, "pick the images most worth labelling, as a CSV file and a page to fill it in")
    suggest.add_argument("images", help=f"images of the new domain: {DATA}")
    suggest.add_argument("--count", type=int, default=50, help="how many to pick (default: 50)")
    suggest.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    suggest.add_argument("--doubtful", type=Path, metavar="FILE", help="write all doubtful source labels to this CSV")
    add_data_options(suggest)

    audit = add("audit", _audit, "measure the accuracy: draw a random sample with --out, then score it with --labels")
    audit.add_argument("images", nargs="?", help=f"images like those that the model will be used on: {DATA}")
    size = audit.add_mutually_exclusive_group()
    size.add_argument("--count", type=int, help=f"how many to draw (default: {_AUDIT_SIZE})")
    size.add_argument("--width", type=float, help="draw enough for a 95%% interval so wide: 0.1 is 5 points either way")
    audit.add_argument("--out", type=Path, help="the CSV file to write; without it and IMAGES, only plan the size")
    audit.add_argument("--seed", type=int, default=0, help="of the draw (default: 0)")
    audit.add_argument("--extend", type=Path, nargs="+", default=[], metavar="SHEET", help="draw others than these")
    audit.add_argument("--labels", type=Path, nargs="+", metavar="SHEET", help="score the model on these filled sheets")
    add_data_options(audit)


def _suggest(arguments: argparse.Namespace) -> None:
    from trainer.explain.suggesting import write_suggestions
    from trainer.storage.outputs import check_is_no_input

    if arguments.count < 1:
        raise InputError("--count must be at least 1.")
    for flag, file in (("--out", arguments.out), ("--doubtful", arguments.doubtful)):
        if file:
            check_is_no_input(file, [arguments.images, arguments.root / arguments.images], flag)
    data_shards.check_spec(arguments.images, arguments.root)
    model = load(arguments)
    write_suggestions(
        model, open_set(model, arguments, arguments.images), arguments.count, arguments.out, arguments.doubtful
    )


def _audit(arguments: argparse.Namespace) -> None:
    sized = arguments.count is not None or arguments.width is not None
    if arguments.labels and (arguments.images or arguments.out or arguments.extend or sized):
        raise InputError("--labels scores a filled sheet, and takes no IMAGES, --out, --count, --width or --extend.")
    if (
        not arguments.labels
        and not (arguments.images and arguments.out)
        and (arguments.images or arguments.out or not sized)
    ):
        raise InputError(
            "An audit has two steps. Draw a sample: conceptshift audit RUN IMAGES --count 100 --out sheet.csv. "
            "Then, once it is labelled: conceptshift audit RUN --labels sheet.csv."
        )
    if arguments.count is not None and arguments.count < 1:
        raise InputError("--count must be at least 1.")
    (_score_audit if arguments.labels else _draw_audit)(arguments)


def _draw_audit(arguments: argparse.Namespace) -> None:
    from trainer.explain.audit_sample import command_to_score, draw_audit, labels_needed, planning
    from trainer.explain.auditing import open_sheet
    from trainer.storage.outputs import check_is_no_input

    if arguments.images:
        check_is_no_input(arguments.out, [arguments.images, arguments.root / arguments.images, *arguments.extend])
        data_shards.check_spec(arguments.images, arguments.root)
    model = load(arguments, "cpu")
    earlier = [open_sheet(model, sheet) for sheet in arguments.extend]
    count, drawn = arguments.count or _AUDIT_SIZE, sum(map(len, earlier))
    if arguments.width is not None:
        count = max(1, labels_needed(model, arguments.width) - drawn)
    if not arguments.images:
        print(planning(model, count + drawn))
        return
    draw_audit(model, open_set(model, arguments, arguments.images), count, arguments.out, arguments.seed, earlier)
    print(f"Then score it:\n  {command_to_score(model, [*arguments.extend, arguments.out])}")


def _score_audit(arguments: argparse.Namespace) -> None:
    from trainer.explain.auditing import audit_in_words, score_audit

    model = load(arguments)
    print(audit_in_words(model, score_audit(model, arguments.labels)))
