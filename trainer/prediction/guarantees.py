"""What an audit lets `predict` add to its answers, and whether that still holds for the images at hand."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from data_shards.errors import plain
from trainer.errors import InputError
from trainer.prediction.model import Answered, StoredModel
from trainer.trust.abstention import labels_for_coverage, labels_for_error, largest_gap, margins_of
from trainer.trust.drift import FALSE_ALARMS, FEWEST_IMAGES

_DRAW = "conceptshift audit RUN IMAGES --count {} --out sheet.csv"
_log = logging.getLogger(__name__)


@dataclass
class Tally:
    """Sums over images, so that batches and ranks add up."""

    images: int = 0
    accepted: int = 0
    listed: int = 0
    features: np.ndarray | float = 0.0

    def __add__(self, other: Self) -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


class Guarantees:
    def __init__(self, model: StoredModel, max_error: float | None = None, coverage: float | None = None) -> None:
        """Refuses what the model's audit is too small for."""
        self.audit, self.class_names = model.description.audit, np.array(model.class_names, object)
        self.max_error, self.coverage, self.columns = max_error, coverage, []
        if max_error is not None:
            self._check("--max-error", max_error, labels_for_error)
            assert self.audit is not None
            least = self.audit.threshold(max_error).log_ratio
            self.least_margin = np.inf if least is None else least
            self.columns.append("accepted")
        if coverage is not None:
            self._check("--coverage", coverage, labels_for_coverage)
            assert self.audit is not None
            self.largest_gap = largest_gap(self.audit.all_gaps(), coverage)
            if np.isinf(self.largest_gap):
                raise InputError(
                    f"--coverage {coverage:g} cannot be met: too many audited images were skipped or of no class."
                )
            self.columns.append("label_set")

    def _check(self, flag: str, share: float, labels_for: Callable[[float], int]) -> None:
        if not 1e-6 <= share <= 1 - 1e-6:
            raise InputError(f"{flag} is a share between 0 and 1, not {share:g}. For 5%, give 0.05.")
        needed = labels_for(share)
        draw = _DRAW.format(max(100, 4 * needed))
        if self.audit is None:
            raise InputError(f"{flag} needs an audit of this model, since only labels give a guarantee: {draw}")
        if self.audit.n < needed:
            raise InputError(
                f"The audit is too small for {flag} {share:g}: it has {self.audit.n:,} labels, and even a model "
                f"without mistakes needs {needed:,}. Ask for less, or label more: {draw} --extend EARLIER.csv"
            )

    def cells(self, batch: Answered) -> tuple[list[list[str]], Tally]:
        """Each image's cells under `columns`."""
        rows: list[list[str]] = [[] for _ in batch.answers]
        if not rows or self.audit is None:
            return rows, Tally(len(rows))
        logits, tally = batch.logits.double().numpy(), Tally(len(rows), features=batch.features.double().sum(0).numpy())
        for row, own, margin in zip(rows, logits, margins_of(logits), strict=True):
            if self.max_error is not None:
                row.append(str(accepted := int(margin > self.least_margin)))
                tally.accepted += accepted
            if self.coverage is not None:
                likeliest = np.argsort(-own, kind="stable")[: (own.max() - own <= self.largest_gap).sum()]
                row.append(" | ".join(self.class_names[likeliest]))
                tally.listed += len(likeliest)
        return rows, tally

    def say(self, tally: Tally) -> None:
        if (audit := self.audit) is None:
            return
        is_checked = audit.reference is not None and tally.images >= FEWEST_IMAGES
        mean = np.asarray(tally.features) / tally.images
        has_drifted = is_checked and audit.reference and audit.reference.p_value(mean, tally.images) < FALSE_ALARMS
        if self.max_error is not None:
            self._say_accepted(tally, promise=not has_drifted)
        if self.coverage is not None:
            _log.info("`label_set` lists %.1f classes on average.", tally.listed / tally.images)
        if has_drifted:
            _log.warning(
                "Drift: these images do not resemble the audited ones (%s), in their appearance or their mix of "
                "classes. The audit's accuracy%s for them. Audit a sample of these: %s",
                *(
                    plain(audit.images),
                    " and its guarantee no longer hold" if self.columns else " no longer holds",
                    _DRAW.format(100),
                ),
            )
        elif self.columns:
            unchecked = f"Whether they resemble the audited ones cannot be checked under {FEWEST_IMAGES} images."
            _log.info(
                "%s", " ".join(["They resemble the audited images." if is_checked else unchecked, *audit.caveats])
            )

    def _say_accepted(self, tally: Tally, promise: bool) -> None:
        assert self.audit is not None and self.max_error is not None
        error, left = f"{100 * self.max_error:g}%", tally.images - tally.accepted
        if np.isinf(self.least_margin):
            _log.warning(
                "No answer is accepted, and all are left for a person: the audit's %d labels do not show an error "
                "under %s even for the surest answers. Allow a higher --max-error, audit more images, or improve the "
                "model.",
                *(self.audit.n, error),
            )
            return
        promised = f" With 90% confidence, at most {error} of accepted answers are wrong." * promise
        _log.info(
            "%s", f"Accepted {tally.accepted:,}; {left:,} ({left / tally.images:.0%}) are left for a person.{promised}"
        )
