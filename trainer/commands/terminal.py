"""Short tables for a person. A user's names stay text, whatever they hold."""

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from data_shards.errors import plain, some_of

if TYPE_CHECKING:
    from trainer.explain.editing import Edit
    from trainer.prediction.answers import Answer, Explanation

_ROWS, _CLASSES, _BAR = 6, 3, 16
_NOTICEABLE = 0.005


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def print_explanation(explanation: "Explanation") -> None:
    out, rows = console(), explanation.strongest(_ROWS)
    _say(out, f"{explanation.subject.name}: {explanation.label} ({explanation.confidence:.1%})", "bold")
    in_odds = explanation.subject.has_probabilities
    title = f"odds of {explanation.label}" if in_odds else f"adds to {explanation.label}"
    table = _table("concept", "" if in_odds else "in the image", title, "", numbers=[2])
    scale = max(abs(amount) for _, _, amount, _ in rows) or 1
    for name, value, amount, said in rows:
        bar = ("+" if amount > 0 else "-") * round(_BAR * abs(amount) / scale)
        table.add_row(plain(name), value, said, Text(bar, "blue" if amount > 0 else "dark_orange"))
    if others := len(explanation.effects) - len(rows):
        table.add_row(f"{others} weaker", style="dim")
    out.print(table)
    if in_odds:
        _say(out, "Each factor compares the odds with what they would be if that concept alone were switched.", "dim")
    elif explanation.bias is None:
        _say(out, f"Each figure is how far the logit, {explanation.logit:.2f}, falls when that concept alone is 0.")


def print_edit(edit: "Edit") -> None:
    out, changed = console(), edit.changes.total()
    rows = {
        "removed": edit.removed,
        "stand-ins, removed too": edit.stand_ins,
        "no longer needed": edit.replaced,
        "new concepts": edit.added,
    }
    lines = {title: some_of(names) for title, names in rows.items() if names}
    moves = ", ".join(f"{count:,} from {one} to {other}" for (one, other), count in edit.changes.most_common(_CLASSES))
    lines["answers changed"] = f"{changed:,} of {edit.images:,}" + f": {moves}" * bool(changed)
    if edit.accuracy:
        lines["test accuracy"] = "from {:.1%} to {:.1%}".format(*edit.accuracy)
    if shortcuts := edit.model.metrics["concepts"].get("shortcuts"):
        lines["likely shortcuts left"] = some_of([*shortcuts])
    lines["next"] = shlex.join(["conceptshift", "report", str(edit.model.run_dir), "--out", "report.html"])
    _say(out, f"Wrote {edit.model.run_dir}. No audit has measured it yet.", "bold")
    for title, text in lines.items():
        _say(out, f"  {title:<24}{text}")


def print_examples(concept: str, data: str, names: Sequence[str]) -> None:
    _say(console(), f"{concept!r} is strongest in these images of {data}: {', '.join(names)}")


def print_intervention(before: "Answer", after: "Answer", are_probabilities: bool) -> None:
    from trainer.prediction.answers import in_words

    out = console()
    change = "stays" if before.label == after.label else f"changes from {before.label} to"
    _say(out, f"The answer {change} {after.label} ({after.confidence:.1%}).", "bold")
    table = _table("", "", "before", "after", numbers=[2, 3])
    for name, value in before.concepts.items():
        if abs(after.concepts[name] - value) >= _NOTICEABLE:
            table.add_row(
                "concept", plain(name), *(in_words(one.concepts[name], are_probabilities) for one in (before, after))
            )
    likeliest = sorted(
        before.probabilities, key=lambda name: -max(before.probabilities[name], after.probabilities[name])
    )
    for name in likeliest[:_CLASSES]:
        table.add_row("class", plain(name), f"{before.probabilities[name]:.1%}", f"{after.probabilities[name]:.1%}")
    out.print(table)


def _table(*titles: str, numbers: Sequence[int]) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2))
    for place, title in enumerate(titles):
        table.add_column(plain(title), justify="right" if place in numbers else "left", overflow="fold")
    return table


def _say(out: Console, text: str, style: str | None = None) -> None:
    out.print(plain(text), style=style, soft_wrap=True)
