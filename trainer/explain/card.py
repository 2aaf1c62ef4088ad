"""The model card: what a stranger needs to know before relying on a model."""

import re
from collections.abc import Sequence
from pathlib import Path

import yaml

from trainer.prediction.model import StoredModel
from trainer.storage.evidence import evidence_of

CARD = "README.md"
_NAMES_IN_A_NOTEBOOK = 12
_LIMITS = """\
- It gives every image one of its classes, also an image that shows none of them.
- Its figures hold for images like those of the target. Audit it again on any other domain.
- An estimate made without labels is no measurement. Only an audit of a random sample gives a guarantee.
- Explanations show what the model uses, which may be a background or another shortcut.
- It is not private in a formal sense: its weights and class means let somebody guess whether an image trained it.
- The licences of its data and its backbone may restrict its use. This card grants none."""


def facts(model: StoredModel) -> list[tuple[str, str]]:
    """Titles and plain text."""
    spec = model.description.spec
    return [
        *evidence_of(model.description).rows(),
        ("Model", f"{model.description.method}, on {public_name(spec.backbone)} at {spec.image_size} pixels"),
    ]


def short_facts(model: StoredModel) -> list[tuple[str, str]]:
    rows = facts(model)
    for title, names in (("Classes", model.class_names), ("Concepts", model.concept_names)):
        more = f" and {len(names) - _NAMES_IN_A_NOTEBOOK:,} more" * (len(names) > _NAMES_IN_A_NOTEBOOK)
        rows.append((title, ", ".join(names[:_NAMES_IN_A_NOTEBOOK]) + more or "none"))
    return rows


def card_text(model: StoredModel, title: str, place: str) -> str:
    """Markdown with the Hub's header. `place` is what `trainer.load` is given."""
    header: dict[str, object] = {"library_name": "conceptshift", "pipeline_tag": "image-classification"}
    header["tags"] = ["domain-adaptation", *["concept-based"] * bool(model.concept_names)]
    if "/" in (backbone := public_name(model.description.spec.backbone)):
        header["base_model"] = backbone
    explain = 'print(model.explain("image.jpg").contributions)\n' * model.model.class_reads_concepts
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {_text(title)}",
        f"An image classifier of {len(model.class_names):,} classes, trained with conceptshift.",
        _table(("Evidence", ""), facts(model)),
        "## Use",
        f'```python\nimport trainer\n\nmodel = trainer.load({place!r})\nprint(model.predict("image.jpg")[0].label)\n'
        f"{explain}```",
        "## Classes",
        ", ".join(map(_text, model.class_names)),
        "## Concepts",
        _table(("Concept", "Comes from"), _concepts(model)) if model.concept_names else "This model has none.",
        "## Limits",
        _LIMITS,
    ]
    return "\n\n".join(sections) + "\n"


def public_name(name: str) -> str:
    """A published name, or the last part of a local path."""
    is_a_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists()
    return Path(name).name or name if is_a_path else name


def _concepts(model: StoredModel) -> list[tuple[str, str]]:
    rows, offers = [], model.suggested_names
    for place, (own, name) in enumerate(zip(model.model.concept_names, model.concept_names, strict=True)):
        if own in model.description.word_concepts:
            origin = "a phrase; model-labelled"
        elif place < model.model.labelled_concepts:
            origin = "the source's concept labels"
        else:
            origin = "discovered in training" + ", named afterwards" * (own != name)
        rows.append((name, origin + (f"; a text model suggests: {offers[name].name}" if name in offers else "")))
    return rows


def _table(titles: tuple[str, str], rows: Sequence[tuple[str, str]]) -> str:
    lines = [titles, ("---", "---"), *((_text(left), _text(right)) for left, right in rows)]
    return "\n".join(f"| {left} | {right} |" for left, right in lines)


def _text(words: str) -> str:
    """Shown as it is by Markdown. Every renderer knows numbered entities, and not all know the same backslashes."""
    special = r"[\\`*\[\]<>&|$~]|(?<!\w)_|_(?!\w)|__+|^[#+-]|(?<=^\d)\."
    return re.sub(special, lambda found: "".join(f"&#{ord(sign)};" for sign in found[0]), " ".join(words.split()))
