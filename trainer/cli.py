"""The `conceptshift` command. Each sub-command imports what it needs when it runs, so that help is quick."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from data_shards import DataError
from data_shards.commands import add_commands
from data_shards.errors import WorkerDied
from trainer.errors import InputError, TrainingError
from trainer.explain.commands import add_model_commands
from trainer.files import NO_ROOM

_ADAPT_HELP = """\
usage: conceptshift adapt SOURCE TARGET [--key.sub VALUE ...]

Trains a concept model on a frozen foundation backbone, and adapts it to a new domain of photos.

  SOURCE                  labelled images: a folder for each class, or anything else that `pack` reads
  TARGET                  images of the new domain; they need no labels, and any that they have are not used
  --data.concepts TABLE   concept labels, by class or by image; without them the model discovers its own
  --data.labelled IMAGES  a few labelled images of the new domain
  --data.test IMAGES      labelled images of the new domain, only to report the accuracy
  --backbone NAME         the default is facebook/dinov2-small; facebook/dinov2-base is better, and 4 times slower
  --run_dir FOLDER        the default is runs/adapt

It is `conceptshift train --config adapt`, whose --help lists every setting."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    _show_notices()
    try:
        if words[:1] == ["train"]:
            return _train(words[1:])
        if words[:1] == ["adapt"]:
            return _adapt(words[1:])
        parsed = _parser().parse_args(words)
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


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks sys.stderr up each time, because the progress bar replaces it to keep lines above itself.
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _show_notices() -> None:
    for name in ("trainer", "data_shards", "concept_kernels"):
        logger = logging.getLogger(name)
        logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
        logger.handlers = [_Notices()]
        logger.propagate = False


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="conceptshift",
        description="Train image classifiers that explain themselves through concepts and adapt to a new domain.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("adapt", help="adapt to a new domain of photos, on a frozen foundation backbone")
    commands.add_parser("train", help="train a model; `train --help` lists the settings")
    commands.add_parser("recipes", help="list the shipped recipes").set_defaults(run=_recipes)
    commands.add_parser("launch-files", help="print the folder of the launch settings").set_defaults(run=_launch_files)
    add_commands(commands)
    add_model_commands(commands)
    return parser


def _train(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        from trainer.settings_help import settings_help

        print(settings_help())
        return 0

    from trainer.recipes import load_config

    config = load_config(words)

    from trainer.engine.run import train

    return train(config).exit_status


def _adapt(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(_ADAPT_HELP)
        return 0
    if len(words) < 2 or any(word.startswith("--") for word in words[:2]):
        raise InputError("adapt needs the labelled images and then the new ones: conceptshift adapt SOURCE TARGET.")
    return _train(["--config=adapt", f"--data.source={words[0]}", f"--data.target={words[1]}", *words[2:]])


def _recipes(_: argparse.Namespace) -> None:
    from trainer.recipes import recipe_names

    print("\n".join(recipe_names()))


def _launch_files(_: argparse.Namespace) -> None:
    from trainer.recipes import shipped_folder

    print(shipped_folder("launch_files", "launch"))
