"""What sets each comparison method apart, against a literal float64 formula or a peer library."""

import copy
import dataclasses
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis
from sklearn.cluster import KMeans
from sklearn.svm import SVC
from torch.testing import assert_close

from tests.support import random_batch, spec
from trainer.methods import method_class, settings_class
from trainer.methods.base import Step
from trainer.methods.baselines import botcl, conda, srdc, utep
from trainer.objectives.harmonisation import harmonised_weights
from trainer.objectives.post_hoc import choose_examples, fit_planes
from trainer.objectives.robustness import robustness_loss

ROWS, CLASSES, CONCEPTS = 6, 4, 3
STEP = Step(3, 10, None)


def example(name, draws=CONCEPTS, **settings):
    """In evaluation mode, where no row depends on another."""
    torch.manual_seed(0)
    method = method_class(name)(spec(CLASSES, CONCEPTS, std=0.02), settings_class(name)(**settings)).double().eval()
    source = random_batch(ROWS, classes=CLASSES, concepts=CONCEPTS)
    return method, {"source": dataclasses.replace(source, random=torch.rand(ROWS, draws)), "target": random_batch(ROWS)}


def pixels(batches, name="source"):
    return batches[name].views["train"]


def cross_entropy(logits, labels):
    return -torch.log(logits.exp()[range(len(labels)), labels] / logits.exp().sum(1)).mean()


def binary_cross_entropy(predicted, truth):
    return -(truth * predicted.log() + (1 - truth) * (1 - predicted).log()).mean()


def test_cbm_reads_the_class_from_the_concepts_probabilities_alone():
    method, batches = example("cbm")
    model, source = method.model, batches["source"]
    concepts = 1 / (1 + torch.exp(-model.score(model.backbone(pixels(batches)))))
    expected = cross_entropy(model.head(concepts), source.labels) + 5 * binary_cross_entropy(concepts, source.concepts)
    assert_close(method(batches, STEP).total(), expected)


@pytest.mark.parametrize("randint", [0, 0.5])
def test_cem_shares_one_scorer_and_one_randint_mask(randint):
    method, batches = example("cem", randint=randint, embedding_size=2)
    model, source = method.model, batches["source"]
    source.random[0] = torch.tensor([0.1, 0.9, 0.4])
    linear = model.embed(model.backbone(pixels(batches))).view(ROWS, CONCEPTS, 4)
    pairs = torch.maximum(linear, 0.01 * linear)
    own = torch.sigmoid(pairs @ model.mixer.weight[0] + model.mixer.bias[0])
    used = own.clone()
    if randint:
        used[:, [0, 2]] = source.concepts[:, [0, 2]].double()
    logits = model.head((used[..., None] * pairs[..., :2] + (1 - used[..., None]) * pairs[..., 2:]).flatten(1))
    expected = cross_entropy(logits, source.labels) + 5 * binary_cross_entropy(own, source.concepts)
    assert_close(method(batches, STEP).total(), expected)


@pytest.mark.parametrize("name", ["dann", "dann_concepts"])
def test_dann_reverses_the_domain_gradient_on_its_schedule(name):
    method, batches = example(name, width=8, discriminator_width=8)
    model, source = method.model, batches["source"]
    features = model.encode(torch.cat([pixels(batches), pixels(batches, "target")]))
    task = cross_entropy(model.head(features[:ROWS]), source.labels)
    if name == "dann_concepts":
        task = task + 5 * binary_cross_entropy(model.side(features[:ROWS]).sigmoid(), source.concepts)
    domain = binary_cross_entropy(method.discriminator(features).sigmoid(), (torch.arange(2 * ROWS) >= ROWS).double())
    method(batches, STEP).total().backward()
    encoder, critic = model.neck[0].weight, method.discriminator[0].weight
    assert_close(critic.grad, torch.autograd.grad(domain, critic, retain_graph=True)[0])
    assert_close(encoder.grad, torch.autograd.grad(task - math.tanh(5 * 0.3) * domain, encoder)[0])


def test_mcd_heads_widen_the_discrepancy_and_the_backbone_narrows_it():
    method, batches = example("mcd", width=8, eta=7, backbone_updates=3)
    first, second = (head(method.model.backbone(pixels(batches, "target"))).softmax(1) for head in method.model.heads)
    literal = sum(abs(first[i, q] - second[i, q]) for i in range(ROWS) for q in range(CLASSES)) / (ROWS * CLASSES)
    everything, heads, *backbone = method.updates(STEP)
    assert_close(heads.losses(batches, STEP).total(), everything.losses(batches, STEP).total() - 7 * literal)
    assert set(heads.trains) == set(method.model.heads.parameters()) and len(backbone) == 3
    for update in backbone:
        assert_close(update.losses(batches, STEP).total(), 7 * literal)
        assert set(update.trains) == set(method.model.backbone.parameters())


@given(seed=st.integers(0, 999), kappa=st.floats(0, 1))
def test_harmonisation_weighs_only_gradients_that_conflict(seed, kappa):
    domain, task = np.random.default_rng(seed).normal(size=(2, 5))
    # The discriminator's own gradient is no part of the angle.
    gradients = {"shared": torch.tensor(domain), "critic": torch.ones(3)}, {"shared": torch.tensor(task)}
    gh, plus = (np.array(harmonised_weights(*gradients, variant, kappa)) for variant in ("gh", "gh++"))
    if domain @ task >= 0:
        np.testing.assert_allclose([gh, plus], 1)
        return
    projected = domain - task * (domain @ task) / (task @ task) + task - domain * (domain @ task) / (domain @ domain)
    np.testing.assert_allclose(gh[0] * domain + gh[1] * task, projected)
    excess = np.arccos(domain @ task / np.linalg.norm(domain) / np.linalg.norm(task)) - np.pi / 2
    np.testing.assert_allclose(plus, [1 + 2 * np.sin(kappa * excess / 2), 1 - 2 * np.sin((1 - kappa) * excess / 2)])


def test_srdc_clusters_as_scikit_learn_does_from_the_sources_means():
    method, _ = example("srdc", width=8)
    method.source_labels, method.clusters = torch.arange(40) % CLASSES, torch.zeros(60, dtype=torch.long)
    source, target = ([torch.randn(rows, width).double() for width in (128, 8, CLASSES)] for rows in (40, 60))
    with torch.no_grad():
        method.cluster(source, target, first=True)
    start = torch.stack([source[1][label::CLASSES].mean(0) for label in range(CLASSES)]).numpy()
    peer = KMeans(CLASSES, init=start, n_init=1, max_iter=5, tol=0).fit(target[1].numpy())
    np.testing.assert_allclose(method.centres[1].detach(), (start + peer.cluster_centers_) / 2)


def test_srdcs_auxiliary_distribution():
    p = torch.rand(5, 3).double().softmax(1)
    raw = [[p[i, q] / p[:, q].sum().sqrt() for q in range(3)] for i in range(5)]
    assert_close(srdc.auxiliary_distribution(p), torch.tensor([[x / sum(row) for x in row] for row in raw]))


def test_utep_weighs_by_uncertainty():
    method, batches = example("utep", width=8, discriminator_width=8, dropout=0)
    method.prepare(SimpleNamespace(images={"source": range(ROWS), "target": range(ROWS)}))
    uncertainty = torch.cat([method.source_uncertainty.uniform_(), method.target_uncertainty.uniform_()])
    is_target = method.discriminator(method.features(batches)).sigmoid()
    expected = -((1 + uncertainty) * torch.cat([1 - is_target[:ROWS], is_target[ROWS:]]).log()).mean()
    assert_close(method(batches, STEP).terms["discriminator"], expected)

    loss = utep.pseudo_label_loss(torch.tensor([[0.8, 0.1, 0.1], [0.5, 0.35, 0.15]]), torch.tensor([0.5, 0]))
    absent = (2 * 0.95 * math.log(0.95) + 0.85 * math.log(0.85)) / 3
    assert loss.item() == pytest.approx(-0.4 * math.log(0.4) - absent)


def test_uteps_variance_comes_from_dropout_even_in_evaluation():
    method, batches = example("utep", width=8, discriminator_width=8)
    assert method.variance(method.features(batches), passes=10).min() > 0


def test_senns_jacobian_term_equals_the_whole_jacobians():
    method, batches = example("senn", CLASSES, concepts=2, exact_jacobian=True)
    model, squares, _ = method.model, 0, batches.pop("target")
    for image in pixels(batches)[:, None]:
        of_classes = torch.autograd.functional.jacobian(lambda x: model(x).logits.log_softmax(1)[0], image)
        of_concepts = torch.autograd.functional.jacobian(lambda x: model.concept_network(x)[0], image)
        squares += (of_classes.flatten(1) - model.relevance_network(image)[0].T @ of_concepts.flatten(1)).square().sum()
    assert_close(method(batches, STEP).terms["robustness"], squares.sqrt())


def test_random_signs_estimate_the_squared_jacobian_term_without_bias():
    torch.manual_seed(0)
    inputs = torch.randn(1, 5).double().requires_grad_()
    concepts, relevance = inputs[:, :2].sin(), (inputs @ torch.randn(5, 6).double()).view(1, 2, 3)
    parts = inputs, (concepts[..., None] * relevance).sum(1), concepts, relevance
    every = [robustness_loss(*parts, torch.tensor([signs])) for signs in itertools.product((0.0, 1.0), repeat=3)]
    assert_close(torch.stack(every).square().mean(), robustness_loss(*parts).square())


def test_disenn_first_trains_its_vae_alone_at_beta_one():
    method, batches = example("disenn", 2 * CLASSES, autoencoder_share=0.35)
    mean, log_variance = method.model.concept_network(pixels(batches)).chunk(2, 1)
    posterior, prior = torch.distributions.Normal(mean, (log_variance / 2).exp()), torch.distributions.Normal(0, 1)
    kl = torch.distributions.kl_divergence(posterior, prior).sum(1).mean()
    sample = posterior.icdf(batches["source"].random[:, :CLASSES].double())
    error = (method.decoder(sample) - pixels(batches)).square().mean()
    del batches["target"]
    (alone,), (joint,) = (method.updates(Step(index, 10, None)) for index in (3, 4))
    assert_close(alone.losses(batches, STEP).total(), error + kl, rtol=1e-5, atol=0)
    assert joint.losses(batches, STEP).weights["kl"] == 4


@pytest.mark.parametrize(("size", "concepts"), [(16, 4), (32, 20), (64, 50)])
def test_botcls_concepts_start_where_they_have_a_gradient(size, concepts):
    torch.manual_seed(0)
    values = botcl.SlotModel(spec(size=size), concepts).encode(torch.rand(8, 3, size, size))
    assert values.min() > 0.2 and values.max() < 0.7  # tanh's slope is over a half there; a plain start gives 1.0


def test_botcls_retrieval_and_feature_terms():
    torch.manual_seed(0)
    codes, labels = torch.rand(5, 3).double() * 2 - 1, torch.tensor([0, 0, 1, 2, 1])
    pairs = {True: [], False: []}
    for i, j in itertools.product(range(5), repeat=2):
        similarity, same = 10 / 32 * codes[i] @ codes[j], bool(labels[i] == labels[j])
        pairs[same].append(torch.log(1 + similarity.exp()) - same * similarity)
    assert_close(botcl.retrieval_loss(codes, labels), sum(sum(kind) / len(kind) for kind in pairs.values()))

    attended, attention = torch.randn(7, 3, 4).double(), torch.rand(7, 3).double()
    chosen = [attended[attention[:, k] > attention[:, k].mean(), k] for k in range(3)]
    within = [torch.cosine_similarity(rows[:, None], rows, dim=2).mean() for rows in chosen]
    between = [torch.cosine_similarity(a.mean(0), b.mean(0), dim=0) for a, b in itertools.combinations(chosen, 2)]
    assert_close(botcl.feature_cosines(attended, attention), (sum(within) / 3, sum(between) / 3))


def test_unsupervised_cbm_keeps_the_larger_half_of_its_discovered_concepts():
    method, batches = example("unsupervised_cbm", CLASSES, width=8)
    del batches["target"]
    scores = method.model.score(method.model.backbone(pixels(batches)))
    expected = copy.deepcopy(scores[:, CLASSES:].detach())
    for row in expected:
        row[row.argsort()[:2]] = 0
    concepts = method.model(pixels(batches)).concepts
    assert_close(concepts[:, CLASSES:], expected)
    error = (concepts[:, :CLASSES] - torch.eye(CLASSES)[batches["source"].labels]).square().sum() / ROWS
    assert_close(method(batches, STEP).terms["concept"], error)


def test_pcbm_scores_are_distances_from_each_concepts_svm():
    method, _ = example("pcbm")
    features, truth = torch.randn(40, 128).double(), np.random.default_rng(0).integers(-1, 2, (40, CONCEPTS))
    examples = choose_examples(truth, ("a", "b", "c"), 5, seed=0)
    with torch.no_grad():
        fit_planes(method.model, lambda stream, read, rows, view: features[rows], examples, 0.1)
    for concept, rows in enumerate(examples):
        peer = SVC(kernel="linear", C=0.1, tol=1e-6).fit(features[rows], truth[rows, concept])
        expected = peer.decision_function(features) / np.linalg.norm(peer.coef_)
        np.testing.assert_allclose(method.model.scores(features)[:, concept], expected, atol=1e-5)


def test_condas_alignment_equals_scipys_mahalanobis_distances():
    random = np.random.default_rng(0)
    scores, means, roots = (random.normal(size=shape) for shape in ((5, 3), (4, 3), (4, 3, 3)))
    precisions, labels, expected = roots @ roots.transpose(0, 2, 1), np.array([0, 3, 1, 1, 2]), []
    for row, label in zip(scores, labels, strict=True):
        distances = [mahalanobis(row, mean, precision) ** 2 for mean, precision in zip(means, precisions, strict=True)]
        expected.append(3 * np.log(distances.pop(label)) - np.log(np.mean(distances)))
    loss = conda.mahalanobis_loss(*map(torch.from_numpy, (scores, labels, means, precisions)))
    assert loss.item() == pytest.approx(np.mean(expected))
