"""MkDocs hooks: the README as the front page, and reference pages made from the code itself."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

from trainer.commands.cli import ADAPT_HELP, build_parser  # noqa: E402
from trainer.commands.settings_help import settings_help  # noqa: E402

_PYTHON_NAMES = {
    "Train and load": ["trainer.adapt", "trainer.train", "trainer.load"],
    "scikit-learn": ["trainer.estimator.ConceptClassifier"],
    "A loaded model": ["trainer.explain.predictor.Predictor"],
    "What it gives": [f"trainer.prediction.answers.{name}" for name in ("Answer", "Explanation", "Explanations")],
    "Errors": ["trainer.errors.InputError", "trainer.errors.TrainingError", "data_shards.errors.DataError"],
    "Data": [
        "data_shards.opening.open_images",
        "data_shards.opening.pack",
        "data_shards.image_set.ImageSet",
        "data_shards.layout.Layout",
        "data_shards.conversion.Conversion",
    ],
    "Fused ops": ["concept_kernels.mixing.concept_mix", "concept_kernels.contrast.nt_xent"],
}
_MODEL_MEMBERS = """predict frame embed unfamiliar explain intervene locate evaluate intervention_curves prototypes
diagnose name_concepts suggest_names report export save push class_names concept_names categories verdict
metrics run_dir"""


def on_files(files: Any, config: Any) -> Any:
    pages = {
        "index.md": _from_the_root("README.md"),
        "upgrading.md": _from_the_root("CHANGELOG.md"),
        "reference/commands.md": commands_page(),
        "reference/settings.md": settings_page(),
        "reference/python.md": python_page(),
    }
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../README.md", "](index.md").replace("](../CHANGELOG.md", "](upgrading.md")


def commands_page() -> str:
    parts = ["# Commands\n\nWhat `conceptshift COMMAND --help` prints."]
    for name, parser in build_parser()[1].choices.items():
        parser.formatter_class = lambda prog: argparse.HelpFormatter(prog, width=100)
        if name in ("train", "demo"):
            summary = f"{parser.description} " if parser.description else ""
            parts.append(f"## {name}\n\n{summary}It takes the [settings](settings.md) as flags.")
        else:
            parts.append(f"## {name}\n\n{_block(ADAPT_HELP if name == 'adapt' else parser.format_help())}")
    return "\n\n".join(parts)


def settings_page() -> str:
    """`train --help`, with a heading and a table for each group."""
    usage, rest = settings_help().split("\n\n  --", 1)
    parts = ["# Settings", _block(usage)]
    for group in f"general:\n  --{rest}".split("\n\n"):
        heading, *flags = group.split("\n  --")
        title, _, summary = heading.partition(":")
        rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
        for flag in flags:
            name, default, text = re.findall(r"(\S+)(?: (\[.*?\]|\(.*?\)|\S+))?\s*(.*)", flag, re.DOTALL)[0]
            text = re.sub(r"[|*<]", lambda sign: f"&#{ord(sign[0])};", " ".join(text.split()))
            rows.append(f"| `{name}` | {default and f'`{default}`'} | {text} |")
        parts += [f"## {title}", summary.strip(), "\n".join(rows) if flags else ""]
    return "\n\n".join(parts)


def python_page() -> str:
    parts = ["# Python"]
    for title, names in _PYTHON_NAMES.items():
        parts += [f"## {title}", *(f"::: {name}{_options(name)}" for name in names)]
    return "\n\n".join(parts)


def _options(name: str) -> str:
    members = ", ".join(_MODEL_MEMBERS.split())
    own = f"\n    options: {{inherited_members: true, show_if_no_docstring: true, members: [{members}]}}"
    return own if name.endswith(".Predictor") else ""


def _from_the_root(name: str) -> str:
    return (ROOT / name).read_text().replace("](docs/", "](").replace("](CHANGELOG.md", "](upgrading.md")


def _block(text: str) -> str:
    return f"```text\n{text.strip()}\n```"
