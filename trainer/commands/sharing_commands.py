"""The sub-commands that hand a model over. Nothing else ever uploads one."""

import argparse
from pathlib import Path
from typing import Any

from trainer.commands.model_arguments import add_model_command, load


def add_sharing_commands(commands: Any) -> None:
    save = add_model_command(commands, "save", _save, "write the model as one folder, with a model card")
    save.add_argument("--out", type=Path, required=True, help="a new or empty folder")

    push = add_model_command(commands, "push", _push, "upload what `save` writes to the Hugging Face Hub")
    push.add_argument("name", metavar="OWNER/NAME", help="the repository; it is made if it does not exist")
    push.add_argument("--public", action="store_true", help="let anybody download it (default: private)")


def _save(arguments: argparse.Namespace) -> None:
    load(arguments, "cpu").save(arguments.out)
    print(f"Wrote {arguments.out}. Its README.md is the model card.")


def _push(arguments: argparse.Namespace) -> None:
    print(f"Uploaded to {load(arguments, 'cpu').push(arguments.name, arguments.public)}")
