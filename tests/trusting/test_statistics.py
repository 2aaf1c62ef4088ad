"""The intervals, thresholds, sets and the drift test, against peers and simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from scipy.stats import binom, binomtest

from trainer.trust.abstention import gaps_of, labels_for_error, largest_gap, least_margin, margins_of
from trainer.trust.drift import Reference
from trainer.trust.intervals import expected_width, interval, labels_for_width


@given(st.integers(1, 120), st.floats(0, 1))
def test_the_interval_is_scipys_and_covers_any_accuracy(count, accuracy):
    bounds = np.array([interval(right, count) for right in range(count + 1)])
    covers = (bounds[:, 0] <= accuracy) & (accuracy <= bounds[:, 1])
    assert binom.pmf(np.arange(count + 1), count, round(accuracy, 9))[covers].sum() >= 0.95
    right = round(accuracy * count)
    assert bounds[right] == pytest.approx(tuple(binomtest(right, count).proportion_ci()), abs=1e-8)


def test_skipped_images_count_as_wrong_below_and_as_right_above():
    assert interval(80, 90, skipped=10) == (interval(80, 100)[0], interval(90, 100)[1])


@given(st.floats(0.02, 0.5), st.floats(0.5, 0.99))
def test_the_planned_size_is_the_least_that_gives_the_width(width, accuracy):
    count = labels_for_width(width, accuracy)
    assert expected_width(count, accuracy) <= width < expected_width(count - 1, accuracy)


def test_a_flawless_sample_needs_45_labels_for_five_per_cent():
    assert labels_for_error(0.05) == 45
    assert [least_margin(np.arange(1.0, n + 1), np.ones(n, bool), 0.05) for n in (44, 45)] == [np.inf, -1]


@pytest.mark.parametrize("count", [100, 1000])
@pytest.mark.parametrize(
    "chance_of_error",
    [lambda x: 0.052 + 0 * x, lambda x: 0.4 * (1 - x) ** 2, lambda x: np.where(x > 0.9, 0.3, 0.024)],
    ids=["just over everywhere", "falls with the margin", "sure of its mistakes"],
)
def test_the_error_bound_is_broken_in_at_most_a_tenth_of_audits(count, chance_of_error):
    random, everywhere, broken = np.random.default_rng(0), np.linspace(0, 1, 2001), 0
    for _ in range(300):
        margins = random.random(count)
        least = least_margin(margins, random.random(count) > chance_of_error(margins), 0.05)
        broken += np.isfinite(least) and chance_of_error(everywhere[everywhere > least]).mean() > 0.05
    assert broken <= 30


def test_a_large_audit_accepts_most_of_what_it_could_despite_its_surest_answer_being_wrong():
    margins = np.arange(1000.0, 0, -1)
    right = (np.arange(1000) % 50 > 0) & (margins > 200)
    assert 0.75 <= (margins > least_margin(margins, right, 0.05)).mean() <= 0.82


def test_equal_margins_are_accepted_together_or_not_at_all():
    assert (np.ones(100) > least_margin(np.ones(100), np.arange(100) < 60, 0.05)).sum() == 0


def test_sets_hold_the_true_class_as_often_as_asked_at_any_temperature():
    random = np.random.default_rng(0)
    logits = 2 * random.normal(size=(20_000, 5))
    labels = (softmax(logits, 1).cumsum(1) < random.random((20_000, 1))).sum(1)
    gaps = gaps_of(logits, labels)
    covered = [(gaps <= largest_gap(some, 0.9)).mean() for some in gaps[:19_981].reshape(-1, 29)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.007)
    assert (margins_of(logits).argsort() == margins_of(logits / 4).argsort()).all()


def test_drift_is_seldom_imagined_and_a_small_shift_is_found():
    random, scales = np.random.default_rng(0), np.arange(1, 65) ** -0.7
    same, shifted = [], []
    for _ in range(400):
        reference, batch = Reference.of(random.normal(size=(50, 64)) * scales), random.normal(size=(30, 64)) * scales
        same.append(reference.p_value(batch.mean(0), 30))
        shifted.append(reference.p_value(batch.mean(0) + 0.1, 30))
    assert np.mean(np.array(same) < 0.01) <= 0.03 and 0.35 < np.mean(same) < 0.65
    assert np.mean(np.array(shifted) < 0.01) > 0.95
