"""The `conceptshift` command. Each sub-command imports what it needs when it runs, so that help is quick."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from data_shards import DataError
from data_shards.commands import add_commands
from trainer.errors import InputError, TrainingError


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    _show_notices()
    try:
        if words[:1] == ["train"]:
            return _train(words[1:])
        parsed = _parser().parse_args(words)
        return parsed.run(parsed) or 0
    except (InputError, DataError) as error:
        return _fail(str(error), 2)
    except TrainingError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        return 141
    except OSError as error:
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
    commands.add_parser("train", help="train a model; `train --help` lists the settings")
    commands.add_parser("recipes", help="list the shipped recipes").set_defaults(run=_recipes)
    commands.add_parser("launch-files", help="print the folder of the launch settings").set_defaults(run=_launch_files)
    add_commands(commands)

    def model_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("run_dir", type=Path, help="a run folder, or its model folder")
        command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
        return command

    evaluate = model_command("evaluate", "score a model on labelled images and print the scores as JSON")
    evaluate.add_argument("data", help="packed shards, or anything `pack` reads")
    evaluate.add_argument("--concepts", type=Path, help="a table of the true concepts, by class or by image")
    evaluate.add_argument("--root", type=Path, default=Path("data"), help="where named data sets lie (default: data)")
    evaluate.set_defaults(run=_evaluate)

    predict = model_command("predict", "write each image's class, confidence and concepts to a CSV file")
    predict.add_argument("images", type=Path, nargs="+", help="image files or folders")
    predict.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    predict.set_defaults(run=_predict)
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


def _recipes(_: argparse.Namespace) -> None:
    from trainer.recipes import recipe_names

    print("\n".join(recipe_names()))


def _launch_files(_: argparse.Namespace) -> None:
    from trainer.recipes import shipped_folder

    print(shipped_folder("launch_files", "launch"))


def _evaluate(arguments: argparse.Namespace) -> None:
    from data_shards import check_spec, open_images
    from trainer import load

    check_spec(arguments.data, arguments.root)
    model = load(arguments.run_dir, arguments.device)
    images = open_images(arguments.data, root=arguments.root, concepts=arguments.concepts)
    print(json.dumps(model.evaluate(images), indent=2))


def _predict(arguments: argparse.Namespace) -> int:
    from trainer import load
    from trainer.explain.table import write_predictions

    unreadable = write_predictions(load(arguments.run_dir, arguments.device), arguments.images, arguments.out)
    return 1 if unreadable else 0
