"""unified against literal float64 readings of its losses and running state."""

import resource
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trainer
from data_shards import open_images
from tests.kernels.support import simclr_loss
from tests.support import random_batch, run, spec, state_of
from trainer.errors import InputError
from trainer.methods.base import Step
from trainer.methods.unified import Settings, Unified
from trainer.objectives.consistency import RunningMeans, pseudo_labels
from trainer.objectives.contrast import Narrowing

VIEWS, ROWS = ("train", "strong"), 6
UNIFIED = {"method": "unified", "backbone": "compact"}


def binary_cross_entropy(predicted, wanted):
    return -(wanted * predicted.log() + (1 - wanted) * (1 - predicted).log())


def test_every_loss_equals_its_formula():
    torch.manual_seed(0)
    method = Unified(spec(concepts=3), Settings(discovered=2, embedding_size=4, balance=1.5, every_class=True)).double()
    student = method.student
    with torch.no_grad():
        method.model.head.weight.normal_(0, 2)
        method.class_shares.totals.copy_(torch.tensor([[0.25] * 4 + [1, 1], [0.7, 0.2, 0.05, 0.05, 1, 1]]))
        method.prototypes.totals.uniform_()[:, -1] = 1
    source, target = random_batch(ROWS, VIEWS, classes=4, concepts=3), random_batch(ROWS, VIEWS)
    source.concepts[1, 2] = -1
    weak, strong = (torch.cat([source.views[view], target.views[view]]) for view in VIEWS)
    teacher, own = method.model(weak), student(strong)
    odds = teacher.logits[ROWS:].exp() * torch.tensor([1 / 1.5, 1.25, 1.5, 1.5])
    confidence, guesses = (odds / odds.sum(1, keepdim=True)).max(1)
    method.settings.threshold = float(confidence.quantile(0.5))
    sure = confidence >= method.settings.threshold

    known = source.concepts >= 0
    concepts = own.concepts.double()
    lent = concepts[:ROWS].clone()
    lent[:, :3][known] = source.concepts[known].double()
    positive, negative = student.encode(strong)[:ROWS].chunk(2, 2)
    shares = lent.roll(1, 0)[..., None]
    swapped = student.head((shares * positive + (1 - shares) * negative).flatten(1))
    halves = zip(own.features.chunk(2), teacher.features.chunk(2), strict=True)
    expected = {
        "class": -own.logits.log_softmax(1)[range(ROWS), source.labels].mean(),
        "concept": binary_cross_entropy(concepts[:ROWS, :3], source.concepts)[known].mean(),
        "swap": -swapped.log_softmax(1)[range(ROWS), source.labels.roll(1)].mean(),
        "contrast": sum(simclr_loss(first, second, 0.5) for first, second in halves) / 2,
        "class_consistency": -own.logits[ROWS:].log_softmax(1)[range(ROWS), guesses][sure].sum() / ROWS,
        "concept_consistency": binary_cross_entropy(concepts[ROWS:], teacher.concepts[ROWS:])[sure].mean() / 2,
        "grounding": binary_cross_entropy(concepts[ROWS:], method.prototypes.means[guesses])[sure].mean() / 2,
    }
    losses = method({"source": source, "target": target}, Step(5, 10, None))
    torch.testing.assert_close({name: losses.terms[name] for name in expected}, expected, rtol=1e-5, atol=0)
    losses.total().backward()
    assert all((p.grad is not None) == p.requires_grad for p in method.parameters())
    assert all(p.grad is None for p in method.model.parameters())
    counted = torch.cat([source.labels, guesses[sure]]).bincount(minlength=4)
    assert torch.equal(method.prototypes.pending[:, -1], counted.double())


@given(seed=st.integers(0, 99), rate=st.floats(0.01, 0.9))
def test_a_running_mean_fades_only_in_steps_that_meet_its_group(seed, rate):
    random, means, past = np.random.default_rng(seed), RunningMeans(4, 2, rate), {}
    for _ in range(6):
        rows, groups, counted = random.random((5, 2)), random.integers(4, size=5), random.random(5) < 0.6
        means.add(*map(torch.from_numpy, (rows, groups, counted)))
        means.update()
        for group in set(groups[counted]):
            faded = [(row, weight * (1 - rate)) for row, weight in past.get(group, [])]
            past[group] = faded + [(row, 1) for row in rows[counted & (groups == group)]]
    assert means.seen.tolist() == [group in past for group in range(4)]
    for group, pairs in past.items():
        rows, weights = zip(*pairs, strict=True)
        np.testing.assert_allclose(means.means[group], np.average(rows, 0, weights), rtol=1e-4)


def test_balancing_settles_only_doubtful_images():
    shares = torch.tensor([[0.5, 0.5], [1.0, 0.0]])
    guess = pseudo_labels(torch.tensor([[0.6, 0.4], [0.999, 0.001]]).log(), shares, balance=10, threshold=0.8)
    assert guess.labels.tolist() == [1, 0] and guess.confident.all()


@pytest.mark.parametrize(("labels", "known"), [([2, 0, 2, 1], False), ([2, 0, 3, 1], True)])
def test_a_target_label_for_each_class_shows_that_none_is_absent(labels, known):
    method = Unified(spec(concepts=3), Settings())
    method.prepare(SimpleNamespace(images={"labelled": SimpleNamespace(labels=np.array(labels))}, initial_parts=[]))
    assert method.every_class == known


def lopsided(sureness, **settings):
    """A method whose teacher has so far named mostly one class on the target, and a step's batches."""
    torch.manual_seed(0)
    settings = Settings(start=0.2, ramp=0.4, threshold=0.2, lambda_d=2, tau=5, **{"wait": 0} | settings)
    method = Unified(spec(concepts=3), settings).double()
    with torch.no_grad():
        method.model.head.weight.normal_(0, 0.5)
        method.class_shares.totals.copy_(torch.tensor([[0.25] * 4 + [1, 1], [0.97, 0.01, 0.01, 0.01, sureness, 1]]))
    return method, {"source": random_batch(40, VIEWS, classes=4, concepts=3), "target": random_batch(40, VIEWS)}


@pytest.mark.parametrize(
    ("every_class", "index", "sureness", "trust"),
    [
        (False, 2, 0.9, 0),
        (False, 3, 0.9, 0.25),
        (False, 6, 0.8, 1),
        (False, 4, 0.725, 0.25),
        (False, 9, 0.6, 0),
        (True, 0, 0.9, 0),
        (True, 2, 0.3, 0.5),
    ],
)
def test_a_target_that_may_lack_classes_waits_for_a_sure_teacher(every_class, index, sureness, trust):
    method, batches = lopsided(sureness, every_class=every_class, balance=1)
    losses, late = method(batches, Step(index, 10, None)), (trusting := lopsided(1)[0])(batches, Step(9, 10, None))
    taught = ("class_consistency", "concept_consistency", "grounding")
    assert [float(losses.weights[name]) for name in taught] == pytest.approx([trust] * 3, abs=1e-6)
    answers = method.model(torch.cat([batch.views["train"] for batch in batches.values()])).logits[40:].softmax(1)
    assert losses.statistics["confident"] == (answers.amax(1) >= 1 - 0.8 * trust).float().mean()
    sums = torch.cat([answers.sum(0), answers.amax(1).sum()[None]])
    torch.testing.assert_close(method.class_shares.pending[1, :-1], sums)
    (now,) = torch.autograd.grad(losses.terms["discriminator"], method.student.embed.bias)
    (full,) = torch.autograd.grad(late.terms["discriminator"], trusting.student.embed.bias)
    assert full.any()
    torch.testing.assert_close(now, trust * full, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(("steps", "start"), [(600, 300), (1000, 400), (4000, 800)])
def test_a_short_run_waits_for_more_than_its_share(steps, start):
    method, batches = lopsided(1, wait=400)
    trust = [method(batches, Step(index, steps, None)).statistics["trust"] for index in (start, start + 1)]
    assert trust[0] == 0 < trust[1]


@pytest.mark.parametrize("every_class", [False, True])
def test_only_a_target_with_every_class_is_balanced(every_class):
    terms = []
    for balance in (1, 10):
        method, batches = lopsided(1, every_class=every_class, balance=balance)
        terms.append(method(batches, Step(9, 10, None)).terms["class_consistency"])
    assert torch.equal(*terms) != every_class


@pytest.mark.parametrize(
    ("sureness", "every_class", "warns"),
    [
        (0.6, False, True),
        (0.9, False, False),
        (0.6, True, False),
        (None, False, False),
    ],
)
def test_a_run_that_ends_unsure_of_its_target_says_so(sureness, every_class, warns):
    method, _ = lopsided(sureness or 0, every_class=every_class)
    if sureness is None:  # no target
        method.class_shares.totals.zero_()
    assert ("unsure of the target" in (method.held_back() or "")) == warns


def test_narrowing_nearly_keeps_cosines():
    torch.manual_seed(0)
    first = torch.randn(50, 3000)
    second = first + torch.linspace(0, 3, 50)[:, None] * torch.randn(50, 3000)
    narrow = Narrowing(3000, 256)
    assert narrow(first).shape == (50, 256)
    error = torch.cosine_similarity(narrow(first), narrow(second)) - torch.cosine_similarity(first, second)
    assert error.abs().mean() < 0.06


def test_the_stored_model_is_the_running_average_of_the_student(task, tmp_path):
    settings = UNIFIED | {"optim.schedule": "constant", "unified.teacher_decay": 0.15}
    run(task, tmp_path, settings | {"steps": 3})
    before = state_of(tmp_path)
    run(task, tmp_path, settings | {"steps": 4})
    after, stored = state_of(tmp_path), trainer.load(tmp_path).model
    first, head = (
        0.15 * before[f"model.{name}"] + 0.85 * after[f"student.{name}"]
        for name in ("backbone.net.0.0.weight", "head.weight")
    )
    torch.testing.assert_close(stored.backbone.net[0][0].weight, first)
    # Calibration scales the stored head.
    torch.testing.assert_close(stored.head.weight / stored.head.weight.norm(), head / head.norm())


@pytest.mark.parametrize(
    ("changes", "labelled", "discovered"),
    [
        ({}, 3, 1),
        ({"unified.discovered": 0, "data.target": "null"}, 3, 0),
        ({"data.concepts": "null", "data.shots": 1}, 0, 16),
    ],
)
def test_it_learns_from_what_the_user_has(task, tmp_path, changes, labelled, discovered):
    metrics = run(task, tmp_path, UNIFIED | {"steps": 120, "optim.warmup_steps": 5, "optim.lr": 0.004} | changes)
    model = trainer.load(tmp_path)
    assert (model.model.labelled_concepts, len(model.concept_names)) == (labelled, labelled + discovered)
    # On 22 images of an unseen tint, seeds and rounding spread so short a run from 0.55 to 0.95. Chance is 0.25.
    assert model.evaluate(open_images(task / "source"))["accuracy"] > 0.9 and metrics["target"]["accuracy"] > 0.45
    explanation = model.explain(next((task / "test" / "one").iterdir()))
    assert sum(explanation.contributions.values()) + explanation.bias == pytest.approx(explanation.logit, abs=1e-4)


def test_target_labels_change_no_weight(task, tmp_path):
    eager = UNIFIED | {"unified.every_class": True, "unified.threshold": 0}
    run(task, tmp_path / "with", eager)
    run(task, tmp_path / "without", eager | {"data.target": f"{task / 'target'}:unlabelled", "data.test": "null"})
    torch.testing.assert_close(state_of(tmp_path / "with"), state_of(tmp_path / "without"), rtol=0, atol=0)


def test_absent_classes_leave_every_set_but_the_source(task, tmp_path):
    settings = {"steps": 1, "data.absent_classes": "[one, three]", "data.labelled": task / "target"}
    metrics = run(task, tmp_path, UNIFIED | settings)
    assert set(metrics["target"]["class_accuracy"]) == {"zero", "two"}
    kept = sum(len(list((task / "target" / name).iterdir())) for name in ("zero", "two"))
    assert metrics["data"]["images"]["target"] == metrics["data"]["images"]["labelled"] == kept


def test_a_strong_view_that_augments_nothing_is_named(task, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(trainer.engine.feed._log, "handlers", [caplog.handler])
    run(
        task,
        tmp_path,
        UNIFIED
        | {"steps": 1, "config": "common/own_data", "views.strong.scale": "null"}
        | {
            f"views.strong.{name}": 0 for name in ("jitter", "brightness", "contrast", "saturation", "hue", "greyscale")
        },
    )
    assert "views.strong augments nothing" in caplog.text


def test_a_head_that_cannot_fit_in_memory_is_refused_before_it_is_built():
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, limits[1]))
    try:
        with pytest.raises(InputError, match=r"unified\.discovered: 5,000 concepts for 5,000 classes"):
            Unified(spec(classes=5000, concepts=0), Settings())
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    assert len(Unified(spec(classes=5000, concepts=0), Settings(discovered=16)).model.concept_names) == 16
