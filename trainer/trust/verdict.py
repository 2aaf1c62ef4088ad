"""From the signs to an estimate of the target's accuracy, and to plain words."""

import math
from typing import Any, NamedTuple

from trainer.trust.signs import Signs

FEWEST_IMAGES, _FEWEST_A_CLASS = 20, 3
_GOOD, _POOR, _WIDEST_RANGE = 0.85, 0.6, 0.5


class Fit(NamedTuple):
    """The accuracy is a product of the signs' powers. `python -m benchmarks.trust.verdict` fits them."""

    neighbours: float = 0.40
    second_opinions: float = 0.92
    trained_backbone: float = 1.34
    """A further power where the backbone was trained, since its features then lean towards the model's own answers."""

    def accuracy(self, signs: Signs, frozen: bool) -> float:
        product = max(signs.neighbours, 0.02) ** self.neighbours * signs.second_opinions**self.second_opinions
        return product ** (1 if frozen else self.trained_backbone)


def accuracy_range(estimate: float, frozen: bool, images: int) -> tuple[float, float]:
    """The fit's own error, which grows as the estimate falls, and that of so few images."""
    error = math.hypot(min(0.03 + 0.4 * (1 - estimate), 0.17) + 0.04 * (not frozen), 0.8 / math.sqrt(images))
    return max(0.0, estimate - error), min(1.0, estimate + error)


class Situation(NamedTuple):
    """What a run has had, so that it is not advised to try it."""

    has_labels: bool = False
    """Of target images."""
    has_concepts: bool = False
    could_read_names: bool = False
    """The images are like web photos, and the class names did not teach."""
    source_accuracy: float | None = None
    """On held-out images."""


def judge(
    signs: Signs | None,
    frozen: bool,
    images: int,
    classes: int,
    held_back: str | None,
    had: Situation = Situation(),  # noqa: B008
) -> dict[str, Any]:
    """For `adaptation` in metrics.json. `held_back` is why the method did not adapt, if it did not."""
    did = f"It did not adapt: {held_back}." if held_back else "It adapted to the target."
    facts: dict[str, Any] = {"adapted": not held_back, "estimated_accuracy": None, "accuracy_range": None}
    if signs is not None:
        estimate = Fit().accuracy(signs, frozen)
        low, high = accuracy_range(estimate, frozen, images)
        facts |= {"estimated_accuracy": estimate, "accuracy_range": [low, high], "signs": signs._asdict()}
    if signs is None or images < _FEWEST_A_CLASS * classes or high - low > _WIDEST_RANGE:
        return facts | {
            "verdict": "cannot tell",
            "summary": f"{did} Its accuracy cannot be told from {images:,} target images of {classes:,} classes.",
            "advice": "Give more target images, or label some and give them as --data.test.",
        }
    verdict = "good" if estimate >= _GOOD else "poor" if estimate < _POOR else "doubtful"
    if verdict == "poor" and not held_back:
        did = "It tried to adapt, and did not get far."
    summary = f"{did} It is probably right on {estimate:.0%} of the target ({low:.0%} to {high:.0%})."
    if verdict != "good":
        split = signs.neighbours < signs.second_opinions
        summary += " Similar images often get different answers." if split else " Second opinions often disagree."
    return facts | {"verdict": verdict, "summary": summary, "advice": _advice(verdict, frozen, had)}


def _advice(verdict: str, frozen: bool, had: Situation) -> str:
    if verdict == "good":
        return (
            "Look at some of its answers before you rely on it. Only labelled target images can confirm the estimate."
        )
    advice = ["Do not rely on it."] * (verdict == "poor")
    which = "more of the images" if had.has_labels else "about five images a class, the ones"
    advice.append(f"Label {which} that `conceptshift suggest` picks, and train again with them.")
    if not frozen:
        advice.append("More steps may help too, or `conceptshift adapt`.")
    elif had.source_accuracy is not None and had.source_accuracy < _GOOD:
        advice.append(
            f"Even on the source the backbone reaches only {had.source_accuracy:.0%}, so try more source images or a "
            "larger backbone, and check the labels that `conceptshift suggest` doubts."
        )
    elif had.could_read_names:
        advice.append(f"Class names in plain words{' or a concept table' * (not had.has_concepts)} may help too.")
    return " ".join(advice)
