"""What a run wrote about itself in metrics.json. Every part may be absent."""

from typing import Any

from pydantic import BaseModel, Field, ValidationError

from trainer.errors import InputError
from trainer.prediction.model import StoredModel
from trainer.storage.evidence import Evidence, evidence_of
from trainer.storage.model import Verdict
from trainer.trust.grading import Situation


class _ClassNames(BaseModel):
    said: str | None = None


class _Tuned(BaseModel):
    used: bool = False
    said: str = ""


class _Domain(BaseModel):
    colour: tuple[float, float, float]
    contrast: float
    sharpness: float
    scale: float
    pixels: int
    shares: dict[str, float]


class _Domains(BaseModel):
    source: _Domain
    target: _Domain
    said: str

    def changed_most(self, count: int) -> list[str]:
        """The classes whose share differs most, in the source's order."""
        ours, theirs = self.source.shares, self.target.shares
        names = sorted(ours.keys() & theirs.keys(), key=lambda name: (-abs(ours[name] - theirs[name]), name))[:count]
        return [name for name in ours if name in names]


class _Adaptation(BaseModel):
    class_names: _ClassNames | None = None
    tuned: _Tuned | None = None
    resolution: int | None = None
    source_accuracy: float | None = None
    domains: _Domains | None = None


class _Words(BaseModel):
    text_model: str | None = None
    warnings: list[str] = []


class _UnlabelledTarget(BaseModel):
    never_predicted: list[str] = []
    warning: str | None = None


class Shortcut(BaseModel):
    class_name: str = Field(alias="class")
    source: float
    target: float


class ConceptFindings(BaseModel):
    held_out_accuracy: dict[str, float | None] = {}
    shortcuts: dict[str, Shortcut] = {}


class Findings(BaseModel):
    evidence: Evidence
    situation: Situation
    selected_step: int | None = None
    adaptation: _Adaptation = _Adaptation()
    concepts: ConceptFindings = ConceptFindings()
    words: _Words = _Words()
    unlabelled_target: _UnlabelledTarget = _UnlabelledTarget()

    def verdict_beside(self, scores: dict[str, Any] | None, protocol: dict[str, Any]) -> Verdict | None:
        """An audit leads, then the report's own test images, and then whatever the run found."""
        stored, tested = self.evidence.verdict, Verdict.of_test(scores, protocol, self.situation)
        is_same = stored and tested and (stored.n, stored.accuracy) == (tested.n, tested.accuracy)
        return stored if self.evidence.audit or is_same or not tested else tested


def read_findings(predictor: StoredModel, target_is_the_runs: bool) -> Findings:
    """Without what was found about other images, or about the weights of another step."""
    file = predictor.run_dir / "metrics.json"
    evidence = evidence_of(predictor.description)
    own: dict[str, Any] = {"evidence": evidence, "situation": predictor.description.situation}
    try:
        metrics = predictor.metrics if predictor.has_run and file.is_file() else {}
        findings = Findings.model_validate(metrics | own)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{file} is damaged at {place}. Restore it, or remove it to report without it.") from error
    if target_is_the_runs and findings.selected_step in (None, predictor.description.step):
        return findings
    if not target_is_the_runs and not evidence.audit:  # an audit names its own images
        evidence.verdict = None
    own["concepts"] = ConceptFindings(held_out_accuracy=findings.concepts.held_out_accuracy)
    return Findings(words=findings.words, adaptation=_Adaptation(class_names=findings.adaptation.class_names), **own)
