"""rce against a literal float64 reading of paper 2's equations 1 to 9."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cosine as cosine_distance
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from data_shards import View, eval_pixels, open_images
from tests.support import assert_same_state, metrics_of, random_batch, run, spec, state_of
from trainer.methods.base import Step
from trainer.methods.rce import Rce, Settings
from trainer.objectives.contrast import fidelity_loss

VIEWS = ("train", "strong", "strong2")
RCE = {"method": "rce", "data.shots": 2, "data.validation_shots": 1}


def cosine(a, b):
    return a @ b / (a.norm() * b.norm())


def literal_fidelity(concepts, labels):
    pairs = [(i, j) for i, j in itertools.combinations(range(len(labels)), 2) if labels[i] == labels[j]]
    return sum(1 - cosine(concepts[i], concepts[j]) for i, j in pairs) / len(pairs) if pairs else 0 * concepts.sum()


def literal_domain_losses(method, batch):
    model, x, y = method.model, batch.views["train"], batch.labels
    concepts = model.concept_network(x)
    relevance = model.relevance_head((model.relevance_backbone or model.concept_network[0])(x))
    logits = 0.8 * model.aggregator(concepts * relevance) + 0.2 * model.selector(concepts)
    strong = torch.cat([model.concept_network(batch.views[view]) for view in VIEWS[1:]])
    contrast, rows = 0, len(strong)
    for i in range(rows):
        similar = {j: torch.exp(cosine(strong[i], strong[j]) / 0.5) for j in range(rows) if j != i}
        contrast -= torch.log(similar[(i + rows // 2) % rows] / sum(similar.values())) / rows
    return {
        "class": -torch.log(logits.exp()[range(len(y)), y] / logits.exp().sum(1)).mean(),
        "reconstruction": ((x - method.decoder(concepts)) ** 2).mean(),
        "sparsity": concepts.abs().sum() / len(y),
        "contrast": contrast,
        "grounding": ((concepts - method.bank.prototypes[y]) ** 2).mean(),
        "fidelity": literal_fidelity(concepts, y),
    }


@pytest.mark.parametrize(
    "settings", [{}, {"separate_passes": True}, {"shared_backbone": True, "concepts": 5, "concept_dimension": 3}]
)
def test_every_term_and_gradient_equals_its_equation(settings):
    torch.manual_seed(0)
    # Evaluation mode makes the domains' and views' passes independent, as the equations have them.
    method = Rce(spec(concepts=0), Settings(head_width=8, **settings)).double().eval()
    method.bank.prototypes.normal_()
    batches = {name: random_batch(5, VIEWS, classes=3) for name in ("source", "labelled")}
    losses = method(batches, Step(1, 2, None))
    source, target = (literal_domain_losses(method, batch) for batch in batches.values())
    literal = {name: (source[name] + target[name]) / 2 for name in source}
    torch.testing.assert_close(losses.terms, literal, rtol=1e-9, atol=1e-12)

    regularisers = literal["contrast"] + 0.1 * literal["grounding"] + 0.1 * literal["fidelity"]
    total = literal["class"] + literal["reconstruction"] + 1e-5 * literal["sparsity"] + 0.5 * regularisers
    ours, expected = (torch.autograd.grad(loss, list(method.parameters())) for loss in (losses.total(), total))
    torch.testing.assert_close(ours, expected, rtol=1e-7, atol=1e-11)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9), st.integers(1, 6))
def test_fidelity_loss_equals_the_mean_over_pairs(labels, width):
    concepts = torch.randn(len(labels), width, dtype=torch.float64, generator=torch.Generator().manual_seed(width))
    ours = fidelity_loss(concepts[None], torch.tensor([labels]), classes=5)
    assert ours.item() == pytest.approx(float(literal_fidelity(concepts, labels)), abs=1e-12)


@pytest.mark.parametrize(
    ("parts", "terms"),
    [({"pcg": False, "ccl": False}, []), ({"ccl": False}, ["grounding", "fidelity"])],
)
def test_the_ablations_drop_their_terms_and_views(parts, terms):
    method = Rce(spec(), Settings(head_width=8, **parts)).double()
    losses = method({"source": random_batch(4, classes=4)}, Step(0, 1, None))
    assert list(losses.terms) == ["class", "reconstruction", "sparsity", *terms]
    assert method.streams()["source"].views == ("train",)
    assert losses.terms.get("grounding", 0) == 0  # no prototypes exist before the first update


def test_only_the_concept_network_sees_the_strong_views():
    method = Rce(spec(), Settings(head_width=8)).double()
    seen = {}
    for name, module in (("F", method.model.concept_network[0]), ("H", method.model.relevance_backbone)):
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: len(inputs[0])}))
    method({"source": random_batch(4, VIEWS, classes=4)}, Step(0, 1, None))
    assert seen == {"F": 12, "H": 4}


def test_with_separate_passes_a_weightless_ccl_changes_nothing(task, tmp_path):
    def model(name, changes):
        run(task, tmp_path / name, RCE | {"rce.beta": 0, "optim.name": "sgd", "optim.lr": 0.01} | changes)
        state = state_of(tmp_path / name)
        return {key: value for key, value in state.items() if not key.endswith("num_batches_tracked")}

    without = model("without", {"rce.ccl": False})
    torch.testing.assert_close(model("separate", {"rce.separate_passes": True}), without, rtol=0, atol=1e-6)
    together = model("together", {})
    assert all(
        (together[key] - value).abs().max() > 1e-4
        for key, value in without.items()
        if "concept_network" in key and "running_mean" in key
    )


@pytest.mark.parametrize("changes", [{"rce.pcg": False}, {"rce.bank": "rolling", "rce.concept_dimension": 2}])
def test_the_prototype_distance_is_that_of_the_stored_model(task, tmp_path, changes):
    # With room for every image, the anchors need no draw.
    settings = RCE | changes | {"rce.source_anchors": 99, "rce.mu": 1, "eval_every": 2}
    logged = run(task, tmp_path / "often", settings)["target"]["prototype_distance"]
    model = trainer.load(tmp_path / "often")
    source, test = (model.aligned(open_images(str(task / name))) for name in ("source", "test"))
    anchors, concepts = (model.outputs(images).concepts.astype(float) for images in (source, test))
    prototypes = [anchors[source.labels == label].mean(0) for label in test.labels]
    distances = [(2 * cosine_distance(*pair)) ** 0.5 for pair in zip(concepts, prototypes, strict=True)]
    assert logged == pytest.approx(np.mean(distances), abs=1e-4)
    events = EventAccumulator(str(tmp_path / "often" / "tensorboard")).Reload().Scalars("target/prototype_distance")
    assert [event.step for event in events] == [2, 4, 6]
    run(task, tmp_path / "once", settings | {"eval_every": 6})
    assert_same_state(tmp_path / "once", tmp_path / "often")  # measuring leaves the bank alone


def test_every_network_is_updated(task, tmp_path):
    settings = RCE | {"optim.weight_decay": 0, "optim.schedule": "constant"}
    run(task, tmp_path, settings | {"steps": 1})
    before = state_of(tmp_path)
    run(task, tmp_path, settings | {"steps": 2})
    after = state_of(tmp_path)
    trained = {name.partition("/")[0] for name in after if "/" in name}
    for network in ("concept_network", "relevance_backbone", "relevance_head", "aggregator", "selector", "decoder"):
        assert any(network in name for name in trained)
    assert [name for name in trained if torch.equal(before[name], after[name])] == []


@pytest.mark.parametrize("mu", [5 / 6, 0.0])
def test_prototypes_are_equation_5_also_where_a_domain_is_short(task, mu):
    source, target = open_images(str(task / "source")), open_images(str(task / "target"))
    source = source.subset([*np.flatnonzero(source.labels > 1), *np.flatnonzero(source.labels == 1)[:2]])
    target = target.subset(np.flatnonzero(target.labels != 2))
    method = Rce(spec(), Settings(head_width=8, mu=mu, bank="literal")).double()
    given = SimpleNamespace(images={"source": source, "labelled": target}, view=View(16), seed=0)
    report = method.prepare(given)["classes_short_of_anchors"]
    names = source.class_names
    assert report == {"source": {names[0]: 0, names[1]: 2}, "target": {names[2]: 0}}
    method.before_step(Step(1, 2, None))
    assert method.model.concept_network.training

    def mean_concepts(images, label):
        rows = [row for owner, row in method.bank.anchors if owner is images and images.labels[row] == label]
        pixels = (eval_pixels([images.image(row) for row in rows], View(16)) * 255).round().double() / 255
        return method.model.concept_network.eval()(pixels).mean(0)

    both = [mu * mean_concepts(source, label) + (1 - mu) * mean_concepts(target, label) for label in (1, 3)]
    expected = torch.stack([mean_concepts(target, 0), both[0], mean_concepts(source, 2), both[1]])
    torch.testing.assert_close(method.bank.prototypes, expected, rtol=1e-9, atol=1e-11)


def test_the_exact_bank_trains_as_the_literal_one_and_the_rolling_one_does_not(task, tmp_path):
    # Two images a domain leave classes out of most batches.
    settings = RCE | {"batch_size": 2, "steps": 8, "optim.name": "sgd", "optim.lr": 0.01, "rce.lambda_grounding": 2}
    states = {}
    for bank in ("exact", "literal", "rolling"):
        run(task, tmp_path / bank, settings | {"rce.bank": bank})
        states[bank] = state_of(tmp_path / bank)
        assert states[bank].pop("bank.prototypes").abs().sum(1).all()
    torch.testing.assert_close(states["exact"], states["literal"], rtol=1e-4, atol=1e-5)
    assert max((states["rolling"][name] - value).abs().max() for name, value in states["literal"].items()) > 1e-3


def test_dropout_and_a_rolling_bank_resume_exactly(task, tmp_path):
    settings = RCE | {"backbone": "lenet", "data.image_size": 32, "rce.bank": "rolling", "optim.schedule": "inverse"}
    run(task, tmp_path / "unbroken", settings)
    run(task, tmp_path / "resumed", settings | {"steps": 3})
    assert run(task, tmp_path / "resumed", settings)["resumed_from_step"] == 3
    assert_same_state(tmp_path / "unbroken", tmp_path / "resumed")
    assert {"fidelity_same_class", "fidelity_different_class"} <= set(metrics_of(tmp_path / "resumed")["target"])


def test_concepts_cannot_drift_together():
    network = Rce(spec(), Settings(head_width=8)).double().model.concept_network
    with torch.no_grad():
        network[1][0].weight.add_(100)
    concepts = network(torch.rand(8, 3, 16, 16, dtype=torch.float64))
    assert concepts.mean(0).abs().max() < 1e-9 and concepts.square().mean().item() == pytest.approx(1, abs=1e-3)
