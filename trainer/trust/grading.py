"""From an accuracy and its uncertainty to one word."""

from typing import Any

GOOD, POOR = 0.85, 0.6
_LEAST_IF_GOOD, _WIDEST = 0.7, 0.4
_IMPROVE = "To improve it, label the images that `conceptshift suggest` picks, and train again with them."


def grade(accuracy: float, low: float, high: float) -> str:
    """The same rule for a measurement with its interval and for an estimate with its range."""
    if high < POOR:
        return "poor"
    if high - low > _WIDEST:
        return "cannot tell"
    return "poor" if accuracy < POOR else "good" if accuracy >= GOOD and low >= _LEAST_IF_GOOD else "doubtful"


def measured(basis: str, accuracy: float, interval: tuple[float, float], n: int) -> dict[str, Any]:
    """The verdict by an "audit" or by the "test" set."""
    verdict, (low, high) = grade(accuracy, *interval), interval
    kind = "audited" if basis == "audit" else "test"
    summary = f"It is right on {accuracy:.1%} of {n:,} {kind} images (95% interval: {low:.1%} to {high:.1%})."
    advice = {
        "good": "To bound the error of the answers that you use, give `conceptshift predict` a --max-error"
        + ("." if basis == "audit" else ", after `conceptshift audit`."),
        "cannot tell": "Label more images: `conceptshift audit` draws them.",
        "doubtful": _IMPROVE,
        "poor": f"Do not rely on it. {_IMPROVE}",
    }[verdict]
    facts = {"basis": basis, "accuracy": accuracy, "interval": [low, high], "n": n}
    return {"verdict": verdict, "summary": summary, "advice": advice, **facts}
