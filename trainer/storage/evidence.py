"""What is known of a model's accuracy and origin, for whoever is handed its folder, an export or a report."""

from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, field_serializer

from trainer.storage.audit import Audit, Threshold
from trainer.storage.model import Description, Verdict

_SETS = ("source", "target", "labelled", "validation", "test")


class Evidence(BaseModel):
    verdict: Verdict | None
    audit: Audit | None
    data: dict[str, str]
    """The data sets' names, by setting."""
    target_labels: int
    """How many trained or chose the model."""
    date: str | None
    conceptshift_version: str | None
    """Of the training. Earlier releases stored neither."""

    @field_serializer("audit")
    def _in_short(self, audit: Audit | None) -> dict[str, Any] | None:
        return audit.summary() if audit else None

    def rows(self) -> list[tuple[str, str]]:
        """Titles and plain text, the verdict first."""
        rows = [("Verdict", f"{self.verdict.verdict.capitalize()}. {self.verdict.summary}")] if self.verdict else []
        return rows + self.details()

    def details(self) -> list[tuple[str, str]]:
        rows = []
        if audit := self.audit:
            rows = [("Audit", " ".join([f"{audit.n:,} images of {audit.images}, on {audit.date}.", *audit.caveats]))]
            rows.append(("Abstention", abstention_in_words(audit.thresholds)))
        rows.append(("Data", "; ".join(f"{setting}: {name}" for setting, name in self.data.items()) or "not recorded"))
        rows.append(("Target labels in training", f"{self.target_labels:,}"))
        trained = (
            f"{self.date}, with conceptshift {self.conceptshift_version}" if self.date else "by an earlier release"
        )
        return [*rows, ("Trained", trained)]


def evidence_of(description: Description) -> Evidence:
    data = {setting: name_of_set(description.data[setting]) for setting in _SETS if description.data.get(setting)}
    return Evidence(
        verdict=description.verdict,
        audit=description.audit,
        data=data,
        target_labels=description.few_shot_count or len(description.few_shot_images),
        date=description.date,
        conceptshift_version=description.conceptshift_version,
    )


def in_metrics(description: Description) -> dict[str, Any]:
    """The parts of metrics.json that an audit changes."""
    verdict, audit = description.verdict, description.audit
    return ({"verdict": verdict.model_dump(mode="json")} if verdict else {}) | (
        {"audit": audit.summary()} if audit else {}
    )


def name_of_set(spec: str | list[str]) -> str:
    """Without the folders or the server that it lay in, which are the trainer's own affair."""
    if isinstance(spec, list):
        return " + ".join(map(name_of_set, spec))
    path = PurePosixPath(spec.partition("?")[0])
    is_short = len(path.parts) <= 2 and not spec.startswith(("/", "~", ".")) and "://" not in spec
    return "a command's output" if spec.startswith("pipe:") else str(path) if is_short else path.name or spec


def abstention_in_words(thresholds: list[Threshold]) -> str:
    usable = [own for own in thresholds if own.accepted_share]
    usable = [own for place, own in enumerate(usable) if not place or usable[place - 1].accepted_share < 1]
    if not usable:
        return "This audit cannot guarantee an error of 20% or less for any share of the answers."
    shares = ", or ".join(
        f"{own.accepted_share:.0%} of the answers if {own.max_error:.0%} may be wrong" for own in usable
    )
    return f"With {usable[0].confidence:.0%} confidence, predict --max-error accepts about {shares}."
