"""The verdict, calibration, unfamiliar images, adapting without the source, rare classes and pruning."""

import csv
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from safetensors.torch import load_file
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

import trainer
from data_shards import Stream, View, open_images, train_batches
from data_shards.order import BalancedOrder
from tests.support import NO_NAMES, assert_same_state, checkpoints_of, metrics_of, run, spec
from trainer.commands.cli import main
from trainer.evaluation.metrics import concept_auc
from trainer.evaluation.pruning import pruned
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.trust.calibration import calibration_error, temperature_for
from trainer.trust.familiarity import Familiarity


@pytest.fixture(scope="module")
def settings(dinov2):
    small = {"method": "adapt", "backbone": dinov2, "data.image_size": 32, "precision": "fp32", "steps": 150}
    return (
        small | NO_NAMES | {"network.instance_norm": True, "batch_size": 32, "data.concepts": "null", "config": "adapt"}
    )


@pytest.fixture(scope="module")
def adapted(task, settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trusted")
    source = shutil.copytree(task / "source", folder / "source")
    run(task, folder / "run", settings | {"data.source": source})
    shutil.rmtree(source)
    return folder / "run"


def clusters(count, classes=6, seed=0, shift=0.0):
    labels = torch.arange(count) % classes
    centres = torch.randn(12, 32, generator=torch.Generator().manual_seed(99))
    noise = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return F.normalize(centres[labels] + 0.5 * noise + shift, dim=1), labels


def test_the_verdict_and_the_model_depend_on_no_target_label(task, settings, adapted, tmp_path, capsys):
    (tmp_path / "flat").mkdir()
    for file in task.glob("target/*/*.png"):
        shutil.copy(file, tmp_path / "flat")
    blind = run(task, tmp_path / "run", settings | {"data.target": tmp_path / "flat", "data.test": "null"})
    assert blind["adaptation"] == metrics_of(adapted)["adaptation"]
    assert 0 < blind["adaptation"]["estimated_accuracy"] < 1
    assert trainer.load(tmp_path / "run").description.temperature == trainer.load(adapted).description.temperature
    low, high = blind["verdict"]["accuracy_range"]
    assert f"{low:.0%} to {high:.0%}" in " ".join(capsys.readouterr().out.split())


def test_a_method_that_never_saw_the_target_says_so_and_names_unused_classes(task, tmp_path, capsys):
    metrics = run(task, tmp_path, {"method": "source_target", "steps": 1})
    assert not metrics["adaptation"]["adapted"] and metrics["verdict"]["verdict"] == "poor"
    model = trainer.load(tmp_path)
    unused = set(model.class_names) - {answer.label for answer in model.predict(task / "target")}
    assert set(metrics["unlabelled_target"]["never_predicted"]) == unused != set()
    assert "never predicted" in (out := capsys.readouterr().out) and "It did not adapt" in out


def test_a_few_images_get_no_number(task, tmp_path):
    said = run(task, tmp_path, {"data.development": 55, "steps": 1})["adaptation"]
    assert (said["verdict"], said["estimated_accuracy"]) == ("cannot tell", None)
    assert trainer.load(tmp_path).description.temperature == 1


def test_the_stored_model_is_scored_as_calibrated_and_its_test_labels_lead(task, adapted):
    model, metrics = trainer.load(adapted), metrics_of(adapted)
    assert (model.verdict.basis, model.verdict.accuracy) == ("test", metrics["target"]["accuracy"])
    assert metrics["verdict"]["summary"] == model.verdict.summary and "probably" not in model.verdict.summary
    again = model.evaluate(open_images(task / "test"))["calibration_error"]
    assert again == pytest.approx(metrics["target"]["calibration_error"], abs=1e-4)


def test_a_run_of_an_earlier_release_keeps_its_numbers_and_says_what_it_lacks(real_data, tmp_path, monkeypatch, capsys):
    if not (releases := sorted(real_data.parent.glob("released/*/unified"))):
        pytest.skip("the released files are absent")
    monkeypatch.chdir(shutil.copytree(releases[0].parent, tmp_path / "copy", copy_function=shutil.copyfile))
    before = trainer.load("unified").predict("target")
    assert main(["predict", "unified", "target", "--unfamiliar", "--out=now.csv"]) == 0
    assert "only 1 - confidence" in capsys.readouterr().err
    assert main(["train", "--config=unified/config.yaml"]) == 0
    assert trainer.load("unified").predict("target") == before
    assert main(["predict", "unified", "target", "--unfamiliar", "--out=now.csv"]) == 0
    assert "only 1 - confidence" not in capsys.readouterr().err


@given(st.integers(0, 100), st.floats(0.4, 0.95))
def test_calibration_and_auc_match_peers(seed, accuracy):
    peer = pytest.importorskip("torchmetrics.functional.classification")
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=(200, 4)) * 3, random.integers(4, size=200)
    probabilities = softmax(logits / temperature_for(logits, accuracy), axis=1)
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=1e-4)
    theirs = peer.multiclass_calibration_error(torch.tensor(softmax(logits / 2, axis=1)), torch.tensor(labels), 4, 15)
    assert calibration_error(softmax(logits / 2, axis=1), labels) == pytest.approx(float(theirs), abs=1e-5)
    values, truth = logits.round(), random.integers(-1, 2, size=(200, 4))
    areas = [roc_auc_score(known[known >= 0], own[known >= 0]) for own, known in zip(values.T, truth.T, strict=True)]
    assert concept_auc(values, truth)["concept_auc"] == pytest.approx(np.mean(areas))


def test_an_unknown_class_in_the_target_stays_unfamiliar():
    (source, labels), (target, truth) = clusters(300, classes=5), clusters(600, seed=1, shift=0.3)
    answers = torch.where(truth < 5, truth, torch.arange(600) // 6 % 5)
    scores = Familiarity.of(source, labels, target, answers, 5, np.arange(9)).unfamiliar(target)
    assert roc_auc_score(truth == 5, scores) > 0.98


def test_predict_marks_another_kind_of_image(task, adapted, tmp_path):
    for number in range(8):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            tmp_path / f"noise{number}.png"
        )
    out = tmp_path / "out.csv"
    assert main(["predict", str(adapted), str(task / "test"), str(tmp_path), "--unfamiliar", f"--out={out}"]) == 0
    rows = list(csv.DictReader(out.open()))
    assert list(rows[0])[:5] == ["path", "label", "confidence", "unfamiliar", "concept_0"]
    assert roc_auc_score(["noise" in row["path"] for row in rows], [float(row["unfamiliar"]) for row in rows]) > 0.9
    assert trainer.load(adapted).unfamiliar(rows[0]["path"]) == [pytest.approx(float(rows[0]["unfamiliar"]), abs=1e-4)]


def test_a_model_adapts_again_without_its_source(task, adapted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first = shutil.copytree(adapted / "model", tmp_path / "first")
    assert main(["name", "first", "concept_0=ring"]) == 0
    more = [
        f"--data.test={task / 'test'}",
        "--steps=60",
        "--checkpoint_every=40",
        "--batch_size=32",
        "--precision=fp32",
    ]
    command = ["adapt", "--init", "first", str(task / "target"), *more]
    assert main(command) == 0 and "warning" not in capsys.readouterr().err
    metrics, model = metrics_of(tmp_path / "runs/adapt-target"), trainer.load("runs/adapt-target")
    assert metrics["data"]["images"]["source"] == 0 and not metrics["init"]["not_taken"]
    assert metrics["target"]["accuracy"] >= metrics_of(adapted)["target"]["accuracy"] - 0.1 > 0.45
    assert model.concept_names == trainer.load(first).concept_names and "ring" in model.concept_names
    copy = shutil.copytree(model.run_dir, tmp_path / "copy")
    shutil.rmtree(checkpoints_of(copy)[-1])
    assert main(["train", "--init=first", f"--data.target={task / 'target'}", *more, "--run_dir=copy"]) == 0
    assert_same_state(copy, model.run_dir)
    assert main(["report", "copy", "--out=report.html"]) == 0
    assert main(["adapt", str(task / "test"), "--init=copy", "--steps=1", "--precision=fp32"]) == 0


def test_concepts_keep_their_meanings_through_init_and_resuming(task, settings, adapted, tmp_path):
    other = settings | {"init": adapted, "data.source": task / "target", "data.target": task / "test"}
    for steps in (2, 3):
        run(task, tmp_path, other | {"steps": steps})
        first, then = (load_file(folder / "model/source.safetensors")["groups"] for folder in (adapted, tmp_path))
        assert torch.equal(first, then)


def test_init_leaves_the_number_of_concepts_open_for_other_classes(task, settings, tmp_path):
    for name in ("zero", "one"):
        shutil.copytree(task / "source" / name, tmp_path / "two" / name)
    brief = settings | {"steps": 1, "data.target": "null", "data.test": "null", "adapt.parts": "never"}
    run(task, tmp_path / "first", brief | {"data.source": tmp_path / "two"})
    run(task, tmp_path / "then", brief | {"init": tmp_path / "first"})
    assert len(trainer.load(tmp_path / "first").concept_names) == 2 < len(trainer.load(tmp_path / "then").concept_names)


def test_labelled_target_images_count_for_the_verdict(task, settings, tmp_path):
    for file in task.glob("target/*/*.png"):
        (tmp_path / "new" / file.parent.name).mkdir(parents=True, exist_ok=True)
        ImageOps.invert(Image.open(file)).save(tmp_path / "new" / file.parent.name / file.name)
    metrics = run(
        task,
        tmp_path / "run",
        settings | dict.fromkeys(("data.target", "data.test", "data.labelled"), tmp_path / "new"),
    )
    low, high = metrics["adaptation"]["accuracy_range"]
    assert 0.65 < low < metrics["target"]["accuracy"] and high > 0.9  # that is training accuracy
    assert metrics["adaptation"]["cross_validated"]["n"] == 64 and metrics["verdict"]["basis"] == "estimate"


def test_a_model_without_its_memory_asks_for_the_source(task, adapted, tmp_path, capsys):
    def adapt_from(init):
        assert main(["adapt", str(task / "target"), f"--init={init}", f"--run_dir={tmp_path / 'next'}"]) == 2
        return capsys.readouterr().err

    run(task, tmp_path / "other", {"steps": 1})
    assert "keeps no memory of its source" in adapt_from(tmp_path / "other")
    (shutil.copytree(adapted / "model", tmp_path / "bare") / "source.safetensors").unlink()
    assert "source.safetensors is missing" in adapt_from(tmp_path / "bare")
    assert trainer.load(tmp_path / "bare").predict(task / "test") == trainer.load(adapted).predict(task / "test")


@given(st.lists(st.integers(1, 200), min_size=2, max_size=6), st.integers(0, 2**31))
def test_a_balanced_order_is_even_and_a_function_of_the_position(sizes, seed):
    labels = np.random.default_rng(0).permutation(np.repeat(2 * np.arange(len(sizes)), sizes))
    rows = BalancedOrder(labels).rows_at(np.arange(30_000), seed, "source")
    np.testing.assert_allclose(np.bincount(labels[rows])[::2] / len(rows), 1 / len(sizes), atol=0.015)
    assert len(np.unique(rows)) == len(labels)
    assert (BalancedOrder(labels).rows_at(np.arange(777, 900, 3), seed, "source") == rows[777:900:3]).all()


def test_workers_decode_the_balanced_rows(task):
    images = open_images(task / "source")
    images = images.subset((images.labels > 0) | (np.arange(len(images)) < 12))
    streams = {"source": Stream(images, 16, {"view": View(size=16)}, balanced=True)}
    found = []
    for loader in ("memory", "workers"):
        batches = train_batches(streams, loader=loader, seed=3, start_step=5, device="cpu", workers=1)
        found.append(next(batches)["source"])
        batches.close()
    assert found[0].index.tolist() == BalancedOrder(images.labels).rows_at(np.arange(80, 96), 3, "source").tolist()
    torch.testing.assert_close(found[1].views, found[0].views, atol=0.01, rtol=0)


@torch.no_grad()
def test_pruning_merges_duplicates_and_keeps_their_effect():
    torch.manual_seed(0)
    model = ConceptEmbeddingModel(spec(concepts=1), embedding_size=4, discovered=4).eval()
    model.mixer.weight *= 30
    model.embed.bias *= 40
    weight, bias = model.embed.weight.view(5, 8, -1), model.embed.bias.view(5, 8)
    for values in (weight, bias, model.mixer.weight, model.mixer.bias):
        values[2] = values[0]
    weight[3], model.mixer.bias[:] = 0, 0
    features = torch.randn(1000, model.backbone.width)
    model.mixer.bias -= model.mix(model.embeddings(features))[1].mean(0)
    smaller, dropped = pruned(model, features)
    assert dropped == {"concept_2": None, "concept_1": "c0"}
    assert smaller.concept_names == ("c0", "concept_0", "concept_3")
    off, both = torch.zeros(1000, 5), torch.tensor([True, False, True, False, False]).expand(1000, 5)
    wanted = model.decide(model.embeddings(features), off, both).logits
    found = smaller.decide(smaller.embeddings(features), off[:, :3], both[:, [0, 1, 4]]).logits
    torch.testing.assert_close(found, wanted, atol=0.02 * float(wanted.std()), rtol=0)
    assert pruned(model, features, named=["concept_1"])[1] == {"concept_2": None}


def test_unified_stores_the_pruned_model_and_trains_on(task, tmp_path):
    many = {"method": "unified", "data.concepts": "null", "data.source": f"[{task}/source, {task}/target, {task}/test]"}
    metrics, model = run(task, tmp_path, many | {"steps": 40, "optim.lr": 0.003}), trainer.load(tmp_path)
    assert set(metrics["merged_concepts"]) == set(model.description.dropped_concepts) != set()
    assert len(load_file(tmp_path / "model/model.safetensors")["mixer.bias"]) == len(model.concept_names) < 16
    assert model.evaluate(open_images(task / "test"))["accuracy"] == metrics["target"]["accuracy"]
    assert run(task, tmp_path, many | {"steps": 41, "optim.lr": 0.003})["resumed_from_step"] == 40
