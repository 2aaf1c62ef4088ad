"""Labelling a target from features, against scikit-learn and on clusters whose truth is known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import cohen_kappa_score
from sklearn.neighbors import kneighbors_graph

from benchmarks.scale.adapt_scale import made_up
from trainer.adaptation.kinds import find_kinds
from trainer.adaptation.labelling import Labeller, Source, Tuning, evened, fit_probe, whitener
from trainer.adaptation.neighbours import NeighbourGraph
from trainer.models.whitening import Whitening
from trainer.objectives import neighbours, target_labels

CLASSES, WIDTH = 12, 48


def domains(counts, shift=1.0, seed=0, device="cpu", apart=1.0):
    """A source with 40 rows a class, and a target whose classes have moved together and each by itself."""
    torch.manual_seed(seed)
    centres, own = apart * torch.randn(2, CLASSES, WIDTH)
    labels = torch.arange(CLASSES).repeat(40), torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
    moved = centres + shift * (1.5 * torch.randn(WIDTH) + own - 0.3 * centres)
    rows = [means[of] + torch.randn(len(of), WIDTH) for means, of in zip((centres, moved), labels, strict=True)]
    source, target = ((part - rows[0].mean(0)) / rows[0].var(0).sum().sqrt() for part in rows)
    return Source(source.to(device), labels[0].to(device), CLASSES, Tuning()), target.to(device), labels[1]


def label(source, target, strategy="auto", known=None):
    known = torch.full([len(target)], -1) if known is None else known
    return Labeller(source, target, known.to(target.device), Tuning()).label(strategy)


def right(result, truth):
    return float((result.probabilities.argmax(1) == truth).float().mean())


def test_the_probe_is_scikit_learns():
    _, rows, labels = domains([30] * CLASSES)
    weight, bias = fit_probe(rows.double(), labels, CLASSES, 1.0)
    theirs = LogisticRegression(C=1.0, tol=1e-9, max_iter=5000).fit(rows.double(), labels).predict_proba(rows.double())
    np.testing.assert_allclose((rows.double() @ weight + bias).softmax(1), theirs, atol=2e-3)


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


def test_whitening_without_shrinkage_gives_a_sphere_and_full_evening_gives_equal_totals():
    rows = torch.randn(200, 5, dtype=torch.float64) * torch.arange(1, 6)
    turned = rows @ whitener(rows.T @ rows, 0)
    torch.testing.assert_close(turned.T @ turned, torch.eye(5).double() * rows.square().sum() / 5)
    torch.testing.assert_close(evened(rows / 3, 1).sum(0), torch.full([5], 40.0).double())
    torch.testing.assert_close(evened(rows, 0), rows.softmax(1))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("counts", "strategies"),
    [
        ([40] * CLASSES, {"all_classes"}),
        ([100, 10] * (CLASSES // 2), {"clusters"}),
        ([60, 0, 0] * (CLASSES // 3), {"clusters", "neighbours"}),
    ],
    ids=["even", "skewed", "absent"],
)
def test_it_beats_the_probe_whatever_the_shares(counts, strategies, seed):
    source, target, truth = domains(counts, seed=seed)
    result, probe = label(source, target), right(label(source, target, "probe"), truth)
    assert result.strategy in strategies
    assert right(result, truth) > probe


def test_forcing_every_class_on_a_target_that_lacks_some_would_hurt():
    source, target, truth = domains([60, 0, 0] * (CLASSES // 3))
    assert right(label(source, target, "all_classes"), truth) < right(label(source, target), truth) - 0.1


@pytest.mark.parametrize(("counts", "shift"), [([40] * CLASSES, 0), ([3, 0] * (CLASSES // 2), 1), ([1] + [0] * 11, 1)])
def test_the_sources_own_domain_and_a_tiny_target_get_the_probe(counts, shift):
    assert label(*domains(counts, shift)[:2]).strategy == "probe"


def test_few_images_of_many_classes_move_only_the_centres():
    source, target, truth = domains([3] * CLASSES, shift=0.8)
    result = label(source, target)
    assert result.strategy == "centres" and right(result, truth) > right(label(source, target, "probe"), truth)


@pytest.mark.parametrize(("counts", "even"), [([40] * CLASSES, True), ([80, 0] * (CLASSES // 2), False)])
def test_classes_that_neighbours_cannot_tell_apart_do_without_the_graph(counts, even):
    source, target, truth = domains(counts, shift=0.3, apart=0.35)
    result = label(source, target)
    assert result.strategy in (["even_centres"] if even else ["centres", "probe"])
    assert right(result, truth) >= right(label(source, target, "probe"), truth)


@pytest.mark.gpu
def test_a_gpu_labels_as_the_cpu_does():
    on_cpu, on_gpu = (label(*domains([40] * CLASSES, device=device)[:2]) for device in ("cpu", "cuda"))
    assert on_gpu.strategy == on_cpu.strategy
    torch.testing.assert_close(on_gpu.probabilities.cpu(), on_cpu.probabilities, atol=0.01, rtol=0)


def test_known_labels_are_kept():
    source, target, truth = domains([40] * CLASSES)
    known = torch.where(torch.arange(len(truth)) % 100 == 0, (truth + 1) % CLASSES, -1)
    assert torch.equal(label(source, target, known=known).probabilities.argmax(1)[known >= 0], known[known >= 0])


def test_blocks_label_a_large_target_and_its_order_changes_nothing(monkeypatch):
    monkeypatch.setattr(target_labels, "BLOCK", 400)
    source, target = made_up(0, 600, CLASSES), made_up(600, 1100, CLASSES)
    torch.manual_seed(0)
    rows = torch.randn(CLASSES, WIDTH)[np.concatenate([source.labels, target.labels])] + torch.randn(1700, WIDTH)
    rows[600:] += 1.5 * torch.randn(WIDTH)
    by_id = dict(zip([*source.content_ids, *target.content_ids], rows, strict=True))

    def kinds(images):
        sets = {"source": source, "target": images.without_labels()}
        return target_labels.label_target(sets, lambda some: torch.stack([by_id[i] for i in some.content_ids])).kinds

    found, order = kinds(target), np.random.default_rng(0).permutation(1100)
    assert (found.numpy() == target.labels).mean() > 0.98
    assert torch.equal(kinds(target.subset(order)), found[order])


def test_the_probe_on_whitened_features_is_scikit_learns_on_standardised_ones():
    source = made_up(0, 240, CLASSES)
    torch.manual_seed(0)
    rows = torch.randn(CLASSES, WIDTH)[source.labels.tolist()] + 2 * torch.randn(240, WIDTH) + 3
    found, whitening = target_labels.label_target({"source": source}, lambda _: rows), Whitening(WIDTH)
    whitening.load_state_dict({"centre": found.centre + 0.1, "matrix": found.matrix})
    weight, bias = whitening.after(*found.probe)
    unit, new = (torch.nn.functional.normalize(part, dim=1) for part in (rows, rows + 3 * torch.randn_like(rows)))
    known, unseen = ((part - unit.mean(0)) / unit.var(0, correction=0).sum().sqrt() for part in (unit, new))
    peer = LogisticRegression(C=Tuning.probe_c, tol=1e-8, max_iter=1000).fit(known.double(), source.labels)
    ours = (whitening(new) @ weight + bias).softmax(1)[:, found.classes.argsort()]
    np.testing.assert_allclose(ours, peer.predict_proba(unseen.double()), atol=5e-3)


def test_kinds_split_a_class_by_its_concepts_unless_they_describe_single_images():
    labels = np.repeat([0, 0, 1, 1, 1], [6, 5, 7, 1, 1])
    concepts = np.repeat(np.int8([[1, 0], [0, -1], [1, 0], [0, 0], [0, 1]]), [6, 5, 7, 1, 1], axis=0)
    kinds = find_kinds(labels, concepts)
    assert len(kinds.classes) == 4 and (kinds.classes[kinds.of_images] == labels).all()
    assert (kinds.concepts[kinds.of_images[:18]] == concepts[:18]).all()
    assert kinds.concepts[kinds.of_images[18:]].tolist() == [[0, -1]] * 2
    assert len(find_kinds(labels, np.eye(20, dtype=np.int8)).classes) == 2
