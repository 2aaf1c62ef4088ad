"""From an accuracy and its uncertainty to one word, and to advice."""

from typing import Any, NamedTuple

GOOD, POOR = 0.85, 0.6
_LEAST_IF_GOOD, _WIDEST = 0.75, 0.35
MEASURE = "Measure it with `conceptshift audit`, which takes about 100 labels."


class Situation(NamedTuple):
    """What a run has had, so that it is not advised to try it."""

    is_frozen: bool = True
    """The backbone."""
    has_labels: bool = False
    """Of target images."""
    has_concepts: bool = False
    could_read_names: bool = False
    """The images are like web photos, and the class names did not teach."""
    source_accuracy: float | None = None
    """On held-out images."""


def grade(accuracy: float, low: float, high: float) -> str:
    """The same rule for a measurement with its interval and for an estimate with its range."""
    if high - low > _WIDEST:
        return "poor" if accuracy < 0.5 and high < GOOD else "cannot tell"
    return "poor" if accuracy < POOR else "good" if accuracy >= GOOD and low >= _LEAST_IF_GOOD else "doubtful"


def measured(
    basis: str, accuracy: float, interval: tuple[float, float], n: int, had: Situation, caveat: str = ""
) -> dict[str, Any]:
    """The verdict by an "audit" or by the "test" set."""
    verdict, (low, high) = grade(accuracy, *interval), interval
    kind = "audited" if basis == "audit" else "test"
    summary = f"It is right on {accuracy:.1%} of {n:,} {kind} images (95% interval: {low:.1%} to {high:.1%}). {caveat}"
    if verdict == "cannot tell":
        summary = f"{summary.strip()} That interval is too wide to call it good or poor."
    if verdict == "good":
        first = "After `conceptshift audit`, " * (basis != "audit")
        advice = f"{first}`conceptshift predict --max-error 0.05` leaves the unsure answers to a person."
    elif verdict == "cannot tell":
        advice = "Label more images: `conceptshift audit` draws them."
    else:
        advice = how_to_improve(verdict, had)
    facts = {"basis": basis, "accuracy": accuracy, "interval": [low, high], "n": n}
    return {"verdict": verdict, "summary": summary.strip(), "advice": advice, **facts}


def how_to_improve(verdict: str, had: Situation) -> str:
    advice = ["Do not rely on it."] * (verdict == "poor")
    which = "more of the images" if had.has_labels else "about five images a class, the ones"
    advice.append(f"To improve it, label {which} that `conceptshift suggest` picks, and train again with them.")
    if not had.is_frozen:
        advice.append("More steps may help too, or `conceptshift adapt`.")
    elif had.source_accuracy is not None and had.source_accuracy < GOOD:
        advice.append(
            f"Even on the source the backbone reaches only {had.source_accuracy:.0%}, so try more source images or a "
            "larger backbone, and check the labels that `conceptshift suggest` doubts."
        )
    elif had.could_read_names:
        advice.append(f"Class names in plain words{' or a concept table' * (not had.has_concepts)} may help too.")
    return " ".join(advice)
