import csv
import itertools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score

from trainer.evaluation.fidelity import fidelity
from trainer.evaluation.metrics import class_scores, concept_f1, concept_scores, information

seeds, sizes = st.integers(0, 1000), st.integers(1, 25)


@given(seeds, sizes, st.floats(0, 1))
def test_concept_f1_is_scikit_learns_over_the_known_entries(seed, rows, rate):
    random = np.random.default_rng(seed)
    truth, predicted = (random.random((rows, 5)) < rate).astype(np.int8), random.random((rows, 5)) < rate
    truth[1:][random.random((rows - 1, 5)) < 0.3] = -1
    truth[:, 4] = -1
    expected = [f1_score(t[t >= 0], p[t >= 0], average="macro") for t, p in zip(truth.T[:4], predicted.T, strict=False)]
    assert concept_f1(predicted, truth) == pytest.approx(np.mean(expected))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seeds, sizes)
def test_mean_class_accuracy_is_balanced_accuracy(seed, rows):
    labels, predicted = np.random.default_rng(seed).integers(4, size=(2, rows))
    scores = class_scores(predicted, labels, tuple("abcd"))
    assert scores["mean_class_accuracy"] == pytest.approx(balanced_accuracy_score(labels, predicted))
    assert scores["n"] == rows


@pytest.mark.parametrize(("tone", "f1", "accuracy"), [("light", 48.0, 93.6), ("dark", 56.3, 93.1)])
def test_always_absent_on_skincon(real_data, tone, f1, accuracy):
    with (real_data / "lists" / "skincon" / f"{tone}_dataset.csv").open() as stream:
        truth = np.array([json.loads(row["concept_values"]) for row in csv.DictReader(stream)])
    scores = concept_scores(truth == 1, truth)
    assert scores["concept_f1"] == 1
    assert 100 * scores["concept_f1_always_absent"] == pytest.approx(f1, abs=0.05)
    assert 100 * scores["concept_accuracy_always_absent"] == pytest.approx(accuracy, abs=0.05)


@given(seeds, st.integers(3, 45))
def test_fidelity_is_the_mean_overlap_of_sets(seed, width):
    random = np.random.default_rng(seed)
    concepts, labels = random.normal(size=(12, width)), np.array([0, 0, 1, 7, *random.integers(2, size=8)])
    ours = fidelity(concepts, labels)
    sets = [set(np.argsort(row)[-ours["fidelity_k"] :]) for row in concepts]
    overlaps = {}
    for i, j in itertools.permutations(range(12), 2):
        overlaps.setdefault((labels[i] == labels[j], labels[i]), []).append(
            len(sets[i] & sets[j]) / len(sets[i] | sets[j])
        )
    for key, kind in (("fidelity_same_class", True), ("fidelity_different_class", False)):
        assert ours[key] == pytest.approx(np.mean([np.mean(v) for (same, _), v in overlaps.items() if same == kind]))


def test_a_collapsed_model_has_full_fidelity_both_ways():
    scores = fidelity(np.tile(np.arange(10.0), (6, 1)), np.array([0, 0, 0, 1, 1, 1]))
    assert scores["fidelity_same_class"] == scores["fidelity_different_class"] == 1


def test_information_rewards_sure_and_varied_predictions():
    assert information(np.eye(4)) == pytest.approx(math.log(4))
    assert information(np.eye(4)[[0, 0, 0]]) == information(np.full((3, 4), 0.25)) == 0
