"""The ways to choose among a run's evaluations. None reads a test label."""

from typing import Any

CRITERIA = {
    "validation": ("validation", "accuracy"),
    "source_validation": ("source_validation", "accuracy"),
    "information": ("unlabelled_target", "information"),
}


def choose(history: list[dict[str, Any]], criterion: str) -> dict[str, Any]:
    """The evaluation that `criterion` prefers; a tie goes to the later one."""
    if criterion == "last":
        return history[-1]
    split, name = CRITERIA[criterion]
    return max(reversed(history), key=lambda scores: scores[split][name])
