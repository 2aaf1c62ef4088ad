"""Short tables for a person. A user's names stay text, whatever they hold."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from data_shards.errors import plain

if TYPE_CHECKING:
    from trainer.prediction.answers import Answer, Explanation

_ROWS, _CLASSES, _BAR = 8, 3, 16
_NOTICEABLE = 0.005


def console() -> Console:
    return Console(highlight=False, markup=False, emoji=False)


def print_explanation(explanation: "Explanation") -> None:
    out, rows = console(), explanation.strongest(_ROWS)
    _say(out, f"{explanation.subject.name}: {explanation.label} ({explanation.confidence:.1%})", "bold")
    table = _table("concept", "in the image", f"adds to {explanation.label}", "", numbers=[2])
    scale = max(abs(amount) for *_, amount in rows) or 1
    for name, value, amount in rows:
        bar = ("+" if amount > 0 else "-") * round(_BAR * abs(amount) / scale)
        table.add_row(plain(name), value, f"{amount:+.2f}", Text(bar, "blue" if amount > 0 else "dark_orange"))
    if others := len(explanation.contributions) - len(rows):
        rest = sum(explanation.contributions.values()) - sum(amount for *_, amount in rows)
        table.add_row(f"{others} more", "", "" if explanation.bias is None else f"{rest:+.2f}", style="dim")
    if explanation.bias is not None:
        table.add_row("bias", "", f"{explanation.bias:+.2f}", style="dim")
        table.add_row("logit", "", f"{explanation.logit:+.2f}", style="dim")
    out.print(table)
    if explanation.bias is None:
        _say(out, f"Each figure is how far the logit, {explanation.logit:.2f}, falls when that concept alone is 0.")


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
