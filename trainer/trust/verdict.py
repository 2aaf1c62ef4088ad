"""The verdict where nothing was measured: an estimate in plain words."""

from typing import Any

from trainer.trust.estimate import Estimate
from trainer.trust.grading import MEASURE, Situation, grade, how_to_improve

FEWEST_IMAGES, _FEWEST_A_CLASS = 20, 3


def judge(
    estimate: Estimate | None, images: int, classes: int, not_adapted: str | None, had: Situation, labels: int = 0
) -> dict[str, Any]:
    """For `adaptation` in metrics.json. `not_adapted` is why, if so. The estimate has cross-validated some `labels`."""
    did = f"It did not adapt: {not_adapted}." if not_adapted else "It adapted to the target."
    facts: dict[str, Any] = {"adapted": not not_adapted, "not_adapted_because": not_adapted}
    facts |= {"estimated_accuracy": estimate and estimate.accuracy, "accuracy_range": estimate and list(estimate[1:])}
    if estimate is None or images < _FEWEST_A_CLASS * classes:
        summary = f"{did} Its accuracy cannot be told from {images:,} target images of {classes:,} classes."
        return facts | {"verdict": "cannot tell", "summary": summary, "advice": f"Give more target images. {MEASURE}"}
    verdict, between = grade(*estimate), f"{estimate.low:.0%} to {estimate.high:.0%}"
    how = f"By cross-validation on {labels:,} labelled images" if labels else "Without labels"
    if verdict == "cannot tell":
        summary = f"{did} {how}, its accuracy can only be put at {between} (a 90% range)."
        summary += "" if labels else " Other models often give other answers, and either may be right."
    else:
        did = "It tried to adapt, and did not get far." if verdict == "poor" and not not_adapted else did
        summary = f"{did} {how}, it is probably right on {estimate.accuracy:.0%} of the target (90% range: {between})."
    advice = [MEASURE, *[how_to_improve(verdict, had)] * (verdict != "good")]
    return facts | {
        "verdict": verdict,
        "summary": summary,
        "advice": " ".join(advice[:: -1 if verdict == "poor" else 1]),
    }
