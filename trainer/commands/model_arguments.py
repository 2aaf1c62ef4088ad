"""What the sub-commands that use a trained model share."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import data_shards
from data_shards.commands import add_layout_options
from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor

DATA = "packed shards, or anything `pack` reads"


def add_model_command(
    commands: Any, name: str, run: Callable[[argparse.Namespace], int | None], summary: str
) -> argparse.ArgumentParser:
    command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    command.add_argument("run_dir", type=Path, help="a run folder, its model folder or checkpoint, or hf:OWNER/NAME")
    command.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    command.add_argument("--method", metavar="MODULE:CLASS", help="the run's method, if that is your own")
    command.set_defaults(run=run)
    return command


def add_data_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--root", type=Path, default=Path("data"), help="where named sets lie (default: data)")
    add_layout_options(command)


def load(arguments: argparse.Namespace, device: str | None = None) -> "Predictor":
    from data_shards.progress import waiting

    with waiting("Opening the model", shown=os.environ.get("RANK", "0") == "0"):
        from trainer.explain.predictor import Predictor

        return Predictor.open(arguments.run_dir, device or arguments.device, arguments.method)


def show(value: Any) -> None:
    print(json.dumps(value, indent=2, default=dataclasses.asdict), flush=True)


def say_written(out: Path) -> None:
    """Not on the standard output if the file itself may have gone there."""
    print(f"Wrote {out}", file=sys.stdout if out.is_file() and not out.is_symlink() else sys.stderr)


def read_pairs(words: list[str], form: str, split: Callable[[str, str], tuple[str, str, str]]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        left, sign, right = split(word, "=")
        if not sign:
            raise InputError(f"{word!r} is not of the form {form}.")
        if pairs.setdefault(left, right) != right:
            raise InputError(f"{left!r} is given both {pairs[left]!r} and {right!r}. Give it one.")
    return pairs


def open_set(
    model: "Predictor", arguments: argparse.Namespace, spec: str, concepts: Path | None = None
) -> "data_shards.ImageSet":
    return model.image_set(spec, root=arguments.root, concepts=concepts, layout=data_shards.Layout.of(arguments))
