"""The `conceptshift` command. Each sub-command imports what it needs when it runs, so that help is quick."""

import argparse
import itertools
import logging
import sys
from collections.abc import Sequence
from typing import Any

from data_shards import DataError
from data_shards.commands import add_commands, parse_command
from data_shards.errors import WorkerDied
from trainer.commands.model_commands import add_model_commands
from trainer.commands.notices import notice_level, show_notices
from trainer.commands.result_commands import add_result_commands
from trainer.commands.sharing_commands import add_sharing_commands
from trainer.errors import InputError, TrainingError
from trainer.plumbing.files import NO_ROOM

ADAPT_HELP = """\
usage: conceptshift adapt SOURCE TARGET [--key.sub VALUE ...]
       conceptshift adapt TARGET --init RUN [--key.sub VALUE ...]

Trains a concept model on a frozen foundation backbone, and adapts it to a new domain: photos, slides, scans
or satellite images.

  SOURCE                  labelled images: a folder for each class, or anything else that `pack` reads
  TARGET                  images of the new domain; they need no labels, and any that they have are not used
  --data.concepts TABLE   concept labels, by class or by image; without them the model discovers its own
  --data.concept_words FILE
                          concept phrases, one a line, such as "has wheels"; a text model labels the images with them
  --adapt.class_names never
                          do not try the class names on that model, which takes 0.8 GB and 4 times the time
  --adapt.tune never      do not train a small network as a teacher, as it does for images unlike web photos
  --adapt.parts never     concepts of whole images in place of parts, in a third of the feature store's space
  --adapt.shares LIST     the target's class shares, if you know them, as in "[healthy=9, faulty=1]"
  --init RUN              go on from this finished adapt run; its source images are not needed
  --data.balanced true    for a source with rare classes
  --data.labelled IMAGES  a few labelled images of the new domain
  --data.test IMAGES      labelled images of the new domain, only to report the accuracy
  --backbone NAME         the default is facebook/dinov2-small; facebook/dinov2-base is better, and 4 times slower
  --run_dir FOLDER        the default is runs/adapt

It is `conceptshift train --config adapt`, whose --help lists every setting."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    show_notices()
    try:
        if words[:1] == ["train"]:
            return _train(words[1:])
        if words[:1] == ["demo"] and not {"-h", "--help"} & set(words):
            return _train(words[1:], is_demo=True)
        if words[:1] == ["adapt"]:
            return _adapt(words[1:])
        parsed = parse_command(*build_parser(), words)
        return parsed.run(parsed) or 0
    except (InputError, DataError) as error:
        return _fail(str(error), 2)
    except (TrainingError, WorkerDied) as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        return 141
    except OSError as error:
        if error.errno in NO_ROOM:
            return _fail(f"{error.filename or 'Writing failed'}: {error.strerror}. Free some disk space.", 1)
        if error.filename is None:
            raise
        return _fail(f"{error.filename}: {error.strerror}.", 2)
    except KeyboardInterrupt:
        return 130


def _fail(message: str, status: int) -> int:
    print(f"error: {message}", file=sys.stderr, flush=True)
    return status


def build_parser() -> tuple[argparse.ArgumentParser, Any]:
    parser = argparse.ArgumentParser(
        prog="conceptshift",
        description="Train image classifiers that explain themselves through concepts and adapt to a new domain.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "train on handwritten digits, with no download, and end with a report"
    commands.add_parser("demo", help=summary, description=f"{summary.capitalize()}.")
    commands.add_parser("adapt", help="adapt to a new domain, on a frozen foundation backbone")
    commands.add_parser("train", help="train a model; `train --help` lists the settings")
    recipes = commands.add_parser("recipes", help="list the shipped recipes, or the tasks and presets that make them")
    recipes.add_argument("words", nargs="*", help="only the names that hold all of these")
    kinds = recipes.add_mutually_exclusive_group()
    kinds.add_argument("--tasks", action="store_true", help="list what --task takes")
    kinds.add_argument("--presets", action="store_true", help="list the presets, which --config takes beside --task")
    recipes.set_defaults(run=_recipes)
    commands.add_parser("launch-files", help="print the folder of the launch settings").set_defaults(run=_launch_files)
    add_commands(commands)
    add_model_commands(commands)
    add_sharing_commands(commands)
    add_result_commands(commands)
    return parser, commands


def _train(words: Sequence[str], is_demo: bool = False) -> int:
    if {"-h", "--help"} & set(words):
        from trainer.commands.settings_help import settings_help

        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--method", action="append", default=[])
        print(settings_help(parser.parse_known_args(words)[0].method))
        return 0

    from data_shards.progress import waiting
    from trainer.commands.in_python import check_trackers
    from trainer.recipes.loading import load_config

    config = load_config(words)
    check_trackers(config)
    with waiting("Loading torch", shown=notice_level() == logging.INFO):
        from trainer.pipeline import train

    outcome = train(config)
    if is_demo and outcome.metrics:
        from trainer.commands.demo import show_demo

        show_demo(config)
    return outcome.exit_status


def _adapt(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(ADAPT_HELP)
        return 0
    places: list[str] = []
    flags: list[str] = []
    for before, word in itertools.pairwise(["", *words]):
        is_a_value = before.startswith("--") and "=" not in before
        (flags if word.startswith("--") or is_a_value else places).append(word)
    keys = {flag.partition("=")[0] for flag in flags}
    wanted = [key for key in ("--data.source", "--data.target") if key not in keys or len(places) == 2]
    if "--init" in keys and len(places) < len(wanted) and "--data.source" in wanted:
        wanted.remove("--data.source")
    if len(places) != len(wanted):
        raise InputError(
            "adapt needs the labelled images and then the new ones: conceptshift adapt SOURCE TARGET. "
            "To go on from a finished run without them: conceptshift adapt TARGET --init RUN."
        )
    return _train(["--config=adapt", *map("=".join, zip(wanted, places, strict=True)), *flags])


def _recipes(arguments: argparse.Namespace) -> None:
    from trainer.recipes.catalogue import preset_names, recipe_names, task_names

    names = task_names() if arguments.tasks else preset_names() if arguments.presets else recipe_names()
    if not (names := [name for name in names if all(word in name for word in arguments.words)]):
        raise InputError(f"No name holds {' and '.join(arguments.words)}.")
    print("\n".join(names))


def _launch_files(_: argparse.Namespace) -> None:
    from trainer.recipes.catalogue import shipped_folder

    print(shipped_folder("launch_files", "launch"))
