"""Labelling a target from features, against scikit-learn and on clusters whose truth is known."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import cohen_kappa_score
from sklearn.neighbors import kneighbors_graph

from benchmarks.scale.adapt_scale import World, made_up
from data_shards import ImageSet
from tests.support import environment, launcher
from tests.warm import run_ranks
from trainer.adaptation import kinds, neighbours
from trainer.adaptation.kinds import fair_sample, find_kinds, some_of_each
from trainer.adaptation.labelled import read_labelled
from trainer.adaptation.labelling import Block, Constants, Hints, Shots, Source, with_shares
from trainer.adaptation.neighbours import NeighbourGraph
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import balancing, fit_probe, ridge_answers, whitener
from trainer.adaptation.target_labels import label_target

CLASSES, WIDTH = 12, 48


def domains(counts, shift=1.0, seed=0, apart=1.0):
    """A source with 40 rows a class, and a target whose classes have moved together and each by itself."""
    torch.manual_seed(seed)
    centres, own = apart * torch.randn(2, len(counts), WIDTH)
    classes = torch.arange(len(counts))
    labels = classes.repeat(40), classes.repeat_interleave(torch.tensor(counts))
    moved = centres + shift * (1.5 * torch.randn(WIDTH) + own - 0.3 * centres)
    rows = [means[of] + torch.randn(len(of), WIDTH) for means, of in zip((centres, moved), labels, strict=True)]
    source, target = ((part - rows[0].mean(0)) / rows[0].var(0).sum().sqrt() for part in rows)
    return (source, labels[0], len(counts), Constants()), target, labels[1]


def answers(source, target, shares=None, hints=(), shots=None):
    return Block(Source(*source, shots), target, hints).label(shares).probabilities.argmax(1)


def probe(source, target):
    return Source(*source).logits(target).argmax(1)


def right(found, truth):
    return float((found == truth).float().mean())


def test_the_probe_is_scikit_learns():
    _, rows, labels = domains([30, 8] * 6)
    weight, bias = fit_probe(rows.double(), labels, CLASSES, 1.0, balancing(labels))
    peer = LogisticRegression(C=1.0, class_weight="balanced", tol=1e-9, max_iter=5000).fit(rows.double(), labels)
    np.testing.assert_allclose((rows.double() @ weight + bias).softmax(1), peer.predict_proba(rows.double()), atol=2e-3)


def test_held_out_answers_are_those_of_fitting_without_each_row():
    _, rows, labels = domains([12, 5, 7])
    rows, others, weights = rows.double(), rows.double() + 0.1 * torch.randn(24, WIDTH), balancing(labels).double()
    centre = weights @ rows / 24
    spread = (rows - centre).square().sum(1).mean().sqrt()
    known, asked = (F.pad((part - centre) / spread, (0, 1), value=1) for part in (rows, others))
    for row, ours in enumerate(ridge_answers(rows, labels, 3, others)):
        rest = torch.arange(24) != row
        peer = Ridge(0.5, fit_intercept=False).fit(known[rest], F.one_hot(labels)[rest], weights[rest])
        np.testing.assert_allclose(ours, peer.predict(asked[[row]])[0], atol=1e-6)


@given(rows=st.integers(2, 60), count=st.integers(1, 8), tile=st.integers(1, 70))
def test_the_graph_is_scikit_learns_for_any_tile(rows, count, tile):
    features = torch.from_numpy(np.random.default_rng(rows).normal(size=(rows, 6)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_TILE", tile)
        graph = NeighbourGraph(features, count)
    chosen = kneighbors_graph(features - features.mean(0), graph.count, metric="cosine").toarray()
    weights = np.choose((chosen + chosen.T).astype(int), [0, 0.3, 1])
    ours = np.zeros((rows, rows))
    ours[graph.starts, graph.ends] = graph.weights
    np.testing.assert_allclose(ours, weights, atol=1e-7)
    # Spreading converges to the solution of one linear system.
    own = graph.count
    solved = np.linalg.solve(np.diag(weights.sum(1) + own) - weights, own * features.numpy())
    np.testing.assert_allclose(graph.spread(features, 0.5, rounds=200), solved, atol=1e-6)


def test_agreement_is_cohens_kappa_over_the_edges():
    angles = torch.arange(30) * torch.pi / 15
    graph, labels = NeighbourGraph(torch.stack([angles.cos(), angles.sin()], 1), 2), torch.arange(30) // 7
    assert graph.agreement(labels) == pytest.approx(cohen_kappa_score(labels[graph.starts], labels[graph.ends]))


def test_whitening_without_shrinkage_gives_a_sphere_and_full_scaling_gives_the_shares():
    rows, shares = torch.randn(200, 5, dtype=torch.float64) * torch.arange(1, 6), torch.arange(5).double() / 10
    turned = rows @ whitener(rows.T @ rows, 0)
    torch.testing.assert_close(turned.T @ turned, torch.eye(5).double() * rows.square().sum() / 5)
    torch.testing.assert_close(with_shares(rows / 3, shares, 1).mean(0), shares)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("counts", [[40] * 12, [100, 10] * 6, [60, 0, 0] * 4], ids=["even", "skewed", "absent"])
def test_it_beats_the_probe_and_finds_the_shares(counts, seed):
    source, target, truth = domains(counts, seed=seed)
    found = answers(source, target)
    assert right(found, truth) > right(probe(source, target), truth)
    assert (found.bincount(minlength=CLASSES) - torch.tensor(counts)).abs().sum() / 2 <= 0.05 * len(truth)


def test_two_hard_classes_are_not_pushed_towards_halves():
    """Each draw's shift happens to help or harm the probe, so they are taken together."""
    gains, shares = [], []
    for seed in range(12):
        source, target, truth = domains([300, 100], shift=0.2, apart=0.3, seed=seed)
        assert Block(Source(*source), target).label().distance > Constants.least_distance
        gains.append(right(found := answers(source, target), truth) - right(probe(source, target), truth))
        shares.append(float(found.float().mean()))
    assert np.mean(gains) > -0.005 and abs(np.mean(shares) - 0.25) < abs(np.mean(shares) - 0.5)


def test_a_large_shift_does_not_overturn_two_classes():
    """Most of the target has a look of its own, which lies towards the source's rarer class."""
    torch.manual_seed(0)
    axes, labels = torch.eye(WIDTH), (torch.arange(400) % 10 < 3).long()
    source, target = (3 * labels[:, None] * axes[0] + torch.randn(400, WIDTH) for _ in range(2))
    target += 1.5 * (axes[2:].sum(0)) + (torch.arange(400) < 340)[:, None] * (4 * axes[0] + 8 * axes[1])
    source, target = ((part - source.mean(0)) / WIDTH**0.5 for part in (source, target))
    found = answers((source, labels, 2, Constants()), target)
    assert found.float().mean() < 0.4 and right(found, labels) > 0.7


def test_given_shares_are_kept_to():
    source, target, truth = domains([150, 30, 0, 60], shift=2, apart=0.4)
    found = answers(source, target, torch.tensor([150, 30, 0, 60]) / 240)
    assert 2 not in found and right(found, truth) > max(0.8, right(answers(source, target), truth))


@pytest.mark.parametrize("seed", range(3))
def test_images_of_no_class_push_no_others_out_of_theirs(seed):
    source, target, truth = domains([40] * 12 + [120], seed=seed)
    known = source[0][source[1] < CLASSES], source[1][source[1] < CLASSES], CLASSES, Constants()
    scored = truth < CLASSES
    assert (
        right(answers(known, target)[scored], truth[scored])
        >= right(answers(known, target[scored]), truth[scored]) - 0.02
    )


def test_the_sources_own_domain_gets_the_probe():
    source, target, _ = domains([40] * CLASSES, shift=0, apart=0.3)
    assert torch.equal(answers(source, target), probe(source, target))


def test_a_teacher_names_clusters_that_the_source_misnames():
    source, target, truth = domains([60] * 4, shift=0.5)
    truth = truth ^ 1
    hints = Hints((3 * F.one_hot(truth) + torch.randn(240, 4)).softmax(1), F.one_hot(truth) + torch.randn(240, 4), 2.5)
    assert right(answers(source, target), truth) < 0.1 < 0.9 < right(answers(source, target, hints=[hints]), truth)


def test_five_labels_a_class_overrule_a_source_that_only_shares_names():
    source, target, truth = domains([60] * 4, shift=0.5, apart=0.5)
    truth, given = truth ^ 1, torch.arange(240) % 12 == 0
    alone = LogisticRegression(C=30).fit(target[given], truth[given]).score(target[~given], truth[~given])
    found = answers(source, target[~given], shots=Shots(target[given], truth[given]))
    assert right(found, truth[~given]) > alone + 0.02


@pytest.mark.gpu
def test_a_gpu_labels_as_the_cpu_does():
    (rows, labels, *more), target, _ = domains([40] * CLASSES)
    on_gpu = answers((rows.cuda(), labels.cuda(), *more), target.cuda()).cpu()
    assert right(on_gpu, answers((rows, labels, *more), target)) > 0.99


def test_a_part_counts_by_what_it_knows_of_the_source():
    (rows, labels, *_), _, _ = domains([1] * CLASSES)
    noise = torch.randn_like(rows)
    near, far = (Space(torch.cat(parts, 1), labels, [WIDTH] * 2) for parts in ((rows, noise), (noise, rows)))
    assert near.weights[1] < 0.1 and far.weights[0] < 0.1 and far.is_far and not near.is_far


def test_the_order_of_domains_and_files_changes_nothing(monkeypatch):
    """The target is like the small domain, which comes last in one order."""
    monkeypatch.setattr(kinds, "BLOCK", 400)
    far, near, target = made_up(0, 1800, CLASSES), made_up(1800, 300, CLASSES), made_up(2100, 1100, CLASSES)
    torch.manual_seed(0)
    centres, by_id = torch.randn(2, CLASSES, WIDTH), {}
    for images, own in ((far, centres[0]), (near, centres[1]), (target, centres[1] + torch.randn(WIDTH))):
        by_id |= zip(images.content_ids, own[images.labels.tolist()] + torch.randn(len(images), WIDTH), strict=True)

    def features(images):
        return torch.stack([by_id[own] for own in images.content_ids])

    def labels(sources, images):
        labelled = read_labelled({"source": ImageSet.joined(sources)}, features, [WIDTH])
        assert len(labelled.source) <= 400
        space = Space(labelled.source, labelled.source_kinds, [WIDTH])
        return labelled.kinds.classes[label_target(labelled, space, images.without_labels(), features).kinds]

    found, order = labels([far, near], target), np.random.default_rng(0).permutation(1100)
    assert (labels([near, far], target.subset(order)) == found[order]).all()
    assert all((found == target.labels)[block].mean() > 0.97 for block in kinds.blocks_of(target))


@given(st.integers(0, 99), st.integers(1, 300))
def test_samples_depend_on_the_images_alone(seed, most):
    images = made_up(seed, 200, 7)
    other = images.subset(np.random.default_rng(seed).permutation(200))
    assert fair_sample(images, most).fingerprint == fair_sample(other, most).fingerprint
    first, second = (own.subset(some_of_each(own.labels, own.content_ids, most, 3)) for own in (images, other))
    assert first.fingerprint == second.fingerprint and np.bincount(first.labels).min() >= 3


def test_two_ranks_share_the_blocks_and_give_the_labels_of_one(tmp_path, monkeypatch):
    script = Path(__file__).with_name("label_on_ranks.py")
    run_ranks(launcher("cpu", 2), [script, tmp_path / "rank"], tmp_path / "log", environment())
    monkeypatch.setattr(kinds, "BLOCK", 300)
    world = World(240, 1500, 12, (48, 64))
    alone, (first, second) = world.labelled(), (torch.load(tmp_path / f"rank{own}") for own in range(2))
    assert (alone.kinds.numpy() == world.target.labels).mean() > 0.9
    for found, _ in (first, second):
        torch.testing.assert_close(found, tuple(alone), atol=1e-3, rtol=1e-3)
    assert second[1] == 900  # its own two blocks, and the first for the common scale


def test_kinds_split_a_class_by_its_concepts_unless_they_describe_single_images():
    labels = np.repeat([0, 0, 1, 1, 1], [6, 5, 7, 1, 1])
    concepts = np.repeat(np.int8([[1, 0], [0, -1], [1, 0], [0, 0], [0, 1]]), [6, 5, 7, 1, 1], axis=0)
    kinds = find_kinds(labels, concepts)
    assert len(kinds.classes) == 4 and (kinds.classes[kinds.of_images] == labels).all()
    assert (kinds.concepts[kinds.of_images[:18]] == concepts[:18]).all()
    assert kinds.concepts[kinds.of_images[18:]].tolist() == [[0, -1]] * 2
    assert len(find_kinds(labels, np.eye(20, dtype=np.int8)).classes) == 2
