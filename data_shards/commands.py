"""The `pack` and `inspect` commands. Heavy imports wait until a command runs."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_shards.conversion import Conversion
from data_shards.errors import DataError
from data_shards.layout import Layout

_SOURCE_HELP = (
    "class folders, a flat folder, a 'path label' list, a table, a zip, a Hugging Face data set (saved, or "
    "hf:OWNER/NAME:SPLIT), WebDataset shards by path, pattern or URL, or a named set such as mnist:train"
)


def add_commands(subparsers: Any) -> None:
    """Adds both commands. Parsing one gives `args.run`, to be called with `args`."""
    summary = "turn images into WebDataset shards"
    pack = subparsers.add_parser("pack", help=summary, description=f"{summary.capitalize()}. Run it again to resume.")
    pack.add_argument("sources", metavar="SOURCE", nargs="+", help=f"{_SOURCE_HELP}; several are joined by class name")
    pack.add_argument("out", metavar="OUT", type=Path, help="a new or empty folder")
    _add_source_options(pack)
    pack.add_argument("--max-side", metavar="PIXELS", type=_positive, help="shrink images with a longer side than this")
    pack.add_argument("--shard-size", metavar="N", type=_positive, default=2000, help="most images a shard (2000)")
    pack.add_argument("--workers", metavar="N", type=_positive, help="processes to use (one for each core)")
    pack.set_defaults(run=_pack)

    summary = "count a set's classes and concepts, verify its checksums and draw training views"
    inspect = subparsers.add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    inspect.add_argument("shards", metavar="SHARDS", nargs="+", help="packed shards, or anything that pack reads")
    _add_source_options(inspect)
    inspect.add_argument("--sheet", metavar="FILE.png", type=Path, help="where to draw the views (in the cache)")
    inspect.add_argument("--no-verify", action="store_true", help="skip the checksums, which read every byte")
    inspect.set_defaults(run=_inspect)


def parse_command(parser: argparse.ArgumentParser, commands: Any, words: Sequence[str]) -> argparse.Namespace:
    """Lets flags stand between a sub-command's paths, which only its own parser can allow."""
    if words and words[0] in commands.choices:
        return commands.choices[words[0]].parse_intermixed_args(words[1:])
    return parser.parse_args(words)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m data_shards", description="Pack and inspect image data.")
    add_commands(commands := parser.add_subparsers(required=True, metavar="COMMAND"))
    args = parse_command(parser, commands, sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("data_shards").setLevel(logging.INFO)
    try:
        args.run(args)
    except DataError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    return 0


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--concepts", metavar="TABLE", type=Path, help="a table of concepts by class or by image")
    parser.add_argument("--root", metavar="FOLDER", type=Path, help="where named sets and a list's images lie")
    parser.add_argument("--skip-broken", action="store_true", help="leave out missing and broken images")
    parser.add_argument("--bands", metavar="R,G,B", type=_numbers, help="the bands or pages to show: one, or three")
    parser.add_argument(
        "--levels", metavar=("BLACK", "WHITE"), nargs=2, type=float, help="the scale of deep images (measured)"
    )
    add_layout_options(parser)


def add_layout_options(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `Layout.of` reads."""
    group = parser.add_argument_group(
        "tables and lists", "Put commas between several names. * stands for any text. A list's fields go by number."
    )
    for name, metavar, text in (
        ("image-column", "NAME", "the column of image paths"),
        ("label-column", "NAMES", "the column of classes, several one-hot columns, or none"),
        ("concept-columns", "NAMES", "the only concept columns, or none; NAME::* gives a concept for each value"),
        ("ignore-columns", "NAMES", "columns to leave out"),
        ("present-values", "VALUES", "cells that mean that a concept is present, beside yes and true"),
        ("absent-values", "VALUES", "cells that mean absent, such as -1, or '' for an empty one"),
        ("unknown-values", "VALUES", "cells that mean unknown, beside empty ones and NA"),
    ):
        group.add_argument(f"--{name}", metavar=metavar, help=text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(_positive(word.strip()) for word in text.strip("[]").split(","))


def _source_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("root", "concepts", "skip_broken")}
    return options | {"layout": Layout.of(args), "conversion": Conversion(args.bands, args.levels)}


def _say(text: str) -> None:
    """Prints even what the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _pack(args: argparse.Namespace) -> None:
    from data_shards.opening import pack
    from data_shards.summary import conversions, headline

    sizes = {name: getattr(args, name) for name in ("max_side", "shard_size", "workers")}
    images = pack(args.sources, args.out, **sizes, **_source_options(args))
    _say("\n".join([f"{args.out}: {headline(images)}", *conversions(images), *images.notes]))


def _inspect(args: argparse.Namespace) -> None:
    from data_shards.opening import open_images
    from data_shards.own_outputs import is_replaceable, remember
    from data_shards.progress import waiting
    from data_shards.storage import cache_folder
    from data_shards.summary import summarise

    if args.sheet and args.sheet.suffix.lower() != ".png":
        raise DataError(f"{args.sheet} must end in .png.")
    if args.sheet and not is_replaceable(args.sheet):
        raise DataError(f"{args.sheet} exists, and may hold somebody's work. Choose another name, or remove it first.")
    images = open_images(args.shards, **_source_options(args))
    _say(summarise(images) + "\n")
    if not args.no_verify:
        with waiting("Verifying the checksums"):
            for pack in images.packs:
                pack.verify()
        _say("Checksums: all match")

    sheet = args.sheet or cache_folder() / "sheets" / f"{images.fingerprint}.png"
    with waiting("Drawing the views"):
        from data_shards.contact_sheet import write_contact_sheet  # imports torch, so the counts come first

        write_contact_sheet(images, sheet)
    remember(sheet)
    _say(f"Contact sheet: {sheet}")
