"""Which answers to accept so that few are wrong, and which classes to list so that the true one is among them.

Both go by differences of logits. A temperature cannot reorder those, so the same labels may also recalibrate.
"""

import math

import numpy as np
from scipy.special import bdtr

RISK = 0.1
"""The chance of an audit so lucky that its threshold lets more errors through than was asked."""
_STEPS = 20


def margins_of(logits: np.ndarray) -> np.ndarray:
    """How far each answer's logit is ahead of the next."""
    best = np.partition(logits.astype(np.float64), -2, axis=1)
    return best[:, -1] - best[:, -2]


def gaps_of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How far each true class's logit is behind the answer's: 0 if that is right, and infinite for the label -1."""
    behind = logits.max(1).astype(np.float64) - logits[np.arange(len(labels)), labels]
    return np.where(labels < 0, np.inf, np.where(logits.argmax(1) == labels, 0, np.maximum(behind, 1e-12)))


def labels_for_error(max_error: float, risk: float = RISK) -> int:
    """The fewest that can show this error rate, if the model gets every one right."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def least_margin(margins: np.ndarray, right: np.ndarray, max_error: float) -> float:
    """The margin that an answer must exceed: -1 to accept all, and infinite to accept none.

    This is Learn-then-Test (Angelopoulos et al. 2021): binomial tests from strict to lenient, until one fails. A few
    early errors would end one such chain, so a large audit starts several, which share the risk and hand it on.
    """
    order = np.argsort(-margins, kind="stable")
    thresholds, errors = np.append(margins[order], -1.0), np.append(0, np.cumsum(~right[order]))
    starts = _starts(len(margins), max_error)
    steps = np.linspace(0, len(margins), _STEPS + 1).round().astype(int).tolist()
    found, risk = math.inf, 0.0
    for size in sorted({*starts, *steps}):
        risk += RISK / len(starts) if size in starts else 0
        accepted = int((margins > thresholds[size]).sum())  # fewer than `size` where margins are equal
        if risk and bdtr(errors[accepted], accepted, max_error) <= risk:
            found = float(thresholds[size])
        else:
            risk = 0.0
    return found


def _starts(size: int, max_error: float) -> list[int]:
    """The chains' first sample sizes. Each is four times the last, and the first passes only if flawless."""
    chains = 1
    while 4**chains * labels_for_error(max_error, RISK / (chains + 1)) <= size:
        chains += 1
    first = labels_for_error(max_error, RISK / chains)
    return [first * 4**chain for chain in range(chains) if first <= size]


def labels_for_coverage(coverage: float) -> int:
    return math.ceil(round(coverage / (1 - coverage), 9))


def largest_gap(gaps: np.ndarray, coverage: float) -> float:
    """Split conformal prediction: the classes at most this far behind hold the true one so often, on average."""
    place = math.ceil(round((len(gaps) + 1) * coverage, 9))
    return float(np.sort(gaps)[place - 1]) if place <= len(gaps) else math.inf
