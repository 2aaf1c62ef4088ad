"""An audit's result. It lies in the model's folder, in a file that training never writes, and holds no image."""

import json
import logging
import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, PositiveFloat

from trainer.errors import InputError
from trainer.plumbing.files import json_digest, write_json
from trainer.trust.abstention import RISK, labels_for_error, least_margin
from trainer.trust.drift import Reference

AUDIT = "audit.json"
FORMAT_VERSION = 1
USUAL_ERRORS = (0.01, 0.02, 0.05, 0.1, 0.2)
_log = logging.getLogger(__name__)


class Measured(BaseModel):
    accuracy: float
    interval: tuple[float, float]
    """95%."""
    n: int


class Threshold(BaseModel):
    max_error: float
    confidence: float = 1 - RISK
    log_ratio: float | None
    """Accept an answer where log(its probability / the next class's) exceeds this. None accepts no answer."""
    accepted_share: float
    """Of the audited images."""


class Audit(Measured):
    format: Literal["conceptshift-audit"] = "conceptshift-audit"
    version: int = FORMAT_VERSION
    weights_sha256: str | None
    date: str
    images: str
    """The name of the set that the sample was drawn from."""
    by_class: dict[str, Measured]
    """By true class."""
    skipped: int
    caveats: list[str]
    temperature: PositiveFloat
    """It takes the place of the model's own."""
    margins: list[float]
    gaps: list[float | None]
    """As in `trainer.trust.abstention`, at that temperature. None is infinite, and the skipped images have that."""
    reference: Reference | None

    def all_gaps(self) -> np.ndarray:
        return np.array([math.inf if gap is None else gap for gap in self.gaps])

    def threshold(self, max_error: float) -> Threshold:
        margins = np.array(self.margins)
        least = least_margin(margins, self.all_gaps() == 0, max_error)
        log_ratio = least if math.isfinite(least) else None
        return Threshold(max_error=max_error, log_ratio=log_ratio, accepted_share=float((margins > least).mean()))

    @property
    def thresholds(self) -> list[Threshold]:
        """For the usual error rates, as far as the audit is large enough."""
        return [self.threshold(error) for error in USUAL_ERRORS if labels_for_error(error) <= self.n]

    def summary(self) -> dict[str, Any]:
        """For metrics.json and exports."""
        hidden = {"format", "version", "weights_sha256", "margins", "gaps", "reference"}
        thresholds = [threshold.model_dump() for threshold in self.thresholds]
        return self.model_dump(mode="json", exclude=hidden) | {"thresholds": thresholds}


def write_audit(model_folder: Path, audit: Audit) -> None:
    values = audit.model_dump(mode="json")
    write_json(model_folder / AUDIT, values | {"own_sha256": json_digest(values)})


def read_audit(model_folder: Path, weights_sha256: str | None) -> Audit | None:
    """None unless these very weights were audited."""
    file = model_folder / AUDIT
    try:
        values = json.loads(file.read_bytes())
        if (version := values["version"]) <= FORMAT_VERSION:
            if values.pop("own_sha256") != json_digest(values):
                raise ValueError
            audit = Audit.model_validate(values)
            if audit.weights_sha256 == weights_sha256:
                return audit
            _log.warning("The model has changed since its audit. Run `conceptshift audit` with the same --labels.")
            return None
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise InputError(
            f"{file} is damaged or was edited. Remove it, and run `conceptshift audit` with the same --labels."
        ) from error
    raise InputError(f"{file} has format version {version}. Upgrade conceptshift to open it.")
