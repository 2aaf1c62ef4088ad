"""The estimate without labels, what labels for training add to it, and the calibration that follows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from trainer.adaptation.labelling import Hints
from trainer.adaptation.space import Space
from trainer.trust.calibration import temperature_from_estimate
from trainer.trust.cross_validation import cross_validated
from trainer.trust.estimate import Estimate, Fit, harmless_confidence, with_labels
from trainer.trust.grading import grade
from trainer.trust.signals import read_signals


def clusters(seed, shift=0.0, noise=0.5):
    labels, centres = torch.arange(300) % 6, torch.randn(6, 32, generator=torch.Generator().manual_seed(99))
    noise = noise * torch.randn(300, 32, generator=torch.Generator().manual_seed(seed))
    return F.normalize(centres[labels] + noise + shift, dim=1), labels


(SOURCE, LABELS), (TARGET, TRUTH) = clusters(0), clusters(1, shift=0.3)
MISNAMED = torch.where(TRUTH < 2, TRUTH ^ 1, TRUTH)


def estimate_of(answers, features="photos", teachers=None):
    signals = read_signals(features, [SOURCE], LABELS, torch.arange(6), [TARGET], answers, teachers or {})
    return Fit().estimate(signals, len(answers))


@pytest.mark.parametrize("features", ["photos", "far"])
@pytest.mark.parametrize(
    ("answers", "verdicts"),
    [
        (TRUTH, ["good"]),
        (torch.where(torch.arange(300) % 7 == 0, (TRUTH + 1) % 6, TRUTH), ["doubtful", "cannot tell"]),
        (MISNAMED, ["cannot tell"]),  # sure of itself, and tidy
        (torch.zeros_like(TRUTH), ["poor"]),
    ],
    ids=["right", "a seventh wrong", "clusters misnamed", "collapsed"],
)
def test_the_range_holds_the_accuracy(answers, verdicts, features):
    estimate = estimate_of(answers, features)
    assert grade(*estimate) in verdicts and estimate.low <= (answers == TRUTH).float().mean() <= estimate.high


def test_a_text_teacher_does_not_vouch_for_its_own_pupil():
    taught = estimate_of(MISNAMED, teachers={"names": Hints(F.one_hot(MISNAMED).float(), TARGET)})
    assert taught[:2] == estimate_of(MISNAMED)[:2]


def test_cross_validation_believes_labels_that_rename_clusters_and_not_random_ones():
    def accuracy(labels):
        known = torch.where(torch.arange(300) < 36, labels, -1)
        return cross_validated(Space(SOURCE, LABELS, [32]), SOURCE, LABELS, TARGET, F.one_hot(TRUTH), known, [])

    assert accuracy((TRUTH + 1) % 6) > 0.9 and accuracy(torch.arange(300) // 6 % 6) < 0.3


def test_labels_overturn_an_estimate_either_way():
    assert with_labels(Estimate(0.45, 0.2, 0.85), 0.95, 30).low > 0.7
    lowered = with_labels(Estimate(0.95, 0.88, 1.0), 0.4, 30)
    assert lowered.accuracy < 0.5 and lowered.high < 0.88


@given(st.floats(0, 1), st.lists(st.floats(0, 1), min_size=3, max_size=3).map(sorted), st.floats(0, 1))
def test_calibration_never_takes_the_confidence_further_from_an_accuracy_in_the_range(confidence, figures, place):
    low, middle, high = figures
    aim, truth = harmless_confidence(confidence, Estimate(middle, low, high)), low + place * (high - low)
    assert abs(aim - truth) <= abs(confidence - truth) + 1e-12


def test_a_model_that_is_too_sure_is_brought_to_the_estimate():
    logits = 9 * np.random.default_rng(0).normal(size=(200, 4))
    assert temperature_from_estimate(logits, Estimate(0.8, 0.6, 0.99)) == 1
    temperature = temperature_from_estimate(logits, Estimate(0.6, 0.5, 0.7))
    assert softmax(logits / temperature, 1).max(1).mean() == pytest.approx(0.6, abs=1e-4)
