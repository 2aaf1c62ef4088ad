import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from data_shards import eval_batches, open_images
from tests.support import AWKWARD_CLASS, AWKWARD_CONCEPT, TEST_IMAGES, metrics_of, run
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.evaluation.interventions import intervention_curves
from trainer.evaluation.metrics import collapse_warning
from trainer.evaluation.prototypes import Strongest
from trainer.explain.diagnosis import diagnose, proxy_distance


@pytest.fixture(scope="module")
def model(runs):
    return trainer.load(runs / "concept_uda", "cpu")


@pytest.fixture(scope="module")
def test_set(awkward_task):
    return open_images(str(awkward_task / "test"), concepts=awkward_task / "concepts.csv")


def test_contributions_and_bias_add_up_to_every_logit(model, image):
    logits = model.model(model.pixels(image)).logits[0]
    for label, logit in zip(model.class_names, logits.tolist(), strict=True):
        explanation = model.explain(image, label)
        assert sum(explanation.contributions.values()) + explanation.bias == pytest.approx(logit, abs=1e-5)
    assert model.explain(image).label == model.predict(image)[0].label == "one"
    assert model.explain(image).most_relevant == "straight"  # the only concept that a one has


def test_an_rce_contribution_is_the_logit_lost_without_the_concept(runs, image):
    predictor = trainer.load(runs / "rce", "cpu")
    explanation, network = predictor.explain(image), predictor.model
    concepts, relevance = network.concepts_and_relevance(predictor.pixels(image), 1)
    concepts[0, predictor.concept_column(explanation.most_relevant)] = 0
    without = network.classify(concepts, relevance)[0, predictor.class_names.index(explanation.label)]
    assert explanation.bias is None
    assert explanation.contributions[explanation.most_relevant] == pytest.approx(
        explanation.logit - without.item(), abs=1e-5
    )


def test_setting_concepts_changes_the_class(model, image):
    own = model.predict(image)[0]
    assert model.intervene(image, own.concepts).confidence == pytest.approx(own.confidence, abs=1e-5)
    answer = model.intervene(image, {AWKWARD_CONCEPT: True, "straight": 0})
    assert answer.label == AWKWARD_CLASS
    assert answer.concepts == {AWKWARD_CONCEPT: 1, "straight": 0, "curl": pytest.approx(own.concepts["curl"], 1e-5)}


@pytest.mark.parametrize(
    ("concepts", "message"),
    [({"strait": 1}, "Did you mean straight"), ({"curl": 2}, "from 0 to 1"), ({"curl": float("nan")}, "from 0 to 1")],
)
def test_a_bad_intervention_is_named(model, image, concepts, message):
    with pytest.raises(InputError, match=message):
        model.intervene(image, concepts)


def test_a_black_box_predicts_but_has_nothing_to_explain(runs, image):
    predictor = trainer.load(runs / "source_target")
    assert predictor.predict(image)[0].concepts == {}
    with pytest.raises(InputError, match="does not decide through concepts"):
        predictor.explain(image)


def test_an_opened_image_gives_its_files_answer(model, image, tmp_path):
    with Image.open(image) as opened:
        ink = opened.convert("RGBA").rotate(90)
    ink.putalpha(ink.convert("L"))
    exif = Image.Exif()
    exif[274] = 6
    ink.save(tmp_path / "turned.png", exif=exif)
    with Image.open(tmp_path / "turned.png") as opened:
        assert model.predict(opened) == model.predict(tmp_path / "turned.png")


def test_curves_equal_interventions_made_one_image_at_a_time(model, test_set, awkward_task):
    images = model.aligned(test_set)
    # Labels that the model cannot know make every correction count.
    images = dataclasses.replace(images, concepts=1 - images.concepts)
    batches = eval_batches(images, model.view, 5, device="cpu")
    result = intervention_curves(model.model, batches, groups=("shape", "shape", "curl"))
    right = np.zeros((len(images), 4, 2))
    for row in range(len(images)):
        file, truth = (
            awkward_task / "test" / images.name(row),
            dict(zip(model.concept_names, images.concepts[row].tolist(), strict=True)),
        )
        own = model.predict(file)[0].concepts
        doubtful = sorted(own, key=lambda name, own=own: abs(own[name] - 0.5))
        for count in range(4):
            answer = model.intervene(file, {name: truth[name] for name in doubtful[:count]})
            concepts = np.mean([(answer.concepts[name] >= 0.5) == truth[name] for name in truth])
            right[row, count] = answer.label == images.class_names[images.labels[row]], concepts
    expected = right.mean(0)[[round(3 * share) for share in result["shares"]]]
    curves = result["curves"]
    assert curves["least_certain_first"]["class_accuracy"] == pytest.approx(expected[:, 0])
    assert curves["least_certain_first"]["concept_accuracy"] == pytest.approx(expected[:, 1])
    for curve in curves.values():
        assert curve["concept_accuracy"] == sorted(curve["concept_accuracy"]) and curve["concept_accuracy"][-1] == 1
        assert curve["class_accuracy"][::10] == pytest.approx(expected[::10, 0])
    assert len(set(curves["by_group"]["concept_accuracy"])) == 3  # none, one or both of the two groups


@given(st.integers(0, 99), st.integers(1, 30), st.integers(1, 7), st.integers(1, 6))
def test_streamed_prototypes_equal_a_full_sort(seed, rows, batch, count):
    activations = np.random.default_rng(seed).integers(5, size=(rows, 3)).astype(np.float32)
    strongest = Strongest(count, 3)
    for start in range(0, rows, batch):
        strongest.add(activations[start : start + batch], np.arange(rows)[start : start + batch])
        assert len(strongest.rows) <= count
    for column in range(3):
        assert strongest.rows[:, column].tolist() == sorted(range(rows), key=lambda r: -activations[r, column])[:count]


def test_prototypes_show_their_concept(model, test_set):
    for name, found in model.prototypes(test_set, 2).items():
        assert [test_set.concepts[prototype.row, test_set.concept_names.index(name)] for prototype in found] == [1, 1]


def test_names_stay_with_a_model_that_is_moved(runs, image, tmp_path):
    shutil.copytree(runs / "rce" / "model", tmp_path / "moved")
    assert main(["name", str(tmp_path / "moved"), "concept_3=thin stroke"]) == 0
    before, after = (trainer.load(folder).predict(image)[0] for folder in (runs / "rce", tmp_path / "moved"))
    assert after.concepts["thin stroke"] == before.concepts["concept_3"] and after.label == before.label
    assert main(["name", str(tmp_path / "moved"), "concept_4=thin stroke"]) == 2
    assert main(["name", str(runs / "concept_uda"), "curl=hook"]) == 2


def test_running_a_finished_run_again_keeps_the_names(task, tmp_path):
    run(task, tmp_path, {"method": "rce", "steps": 1})
    trainer.load(tmp_path).name_concepts({"concept_0": "loop"})
    run(task, tmp_path, {"method": "rce", "steps": 1})
    assert trainer.load(tmp_path).concept_names[0] == "loop"


def test_the_commands_give_pythons_answers(runs, model, image, awkward_task, capsys):
    def output(*words):
        assert main([words[0], str(runs / "concept_uda"), *map(str, words[1:]), "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)

    explanation, source = model.explain(image), str(awkward_task / "source")
    explained = output("explain", image, "--like", source, "--json")
    assert explained["contributions"] == explanation.contributions
    assert explained["prototypes"][source] == output("prototypes", source)[source][explanation.most_relevant]
    assert (
        output("intervene", image, "curl=yes", "--json")["after"]["confidence"]
        == model.intervene(image, {"curl": 1}).confidence
    )
    assert 0 <= output("diagnose", source, awkward_task / "target")["divergence"] <= 2
    scores = output("evaluate", awkward_task / "test", "--interventions", "--concepts", awkward_task / "concepts.csv")
    assert scores["interventions"]["curves"]["random"]["class_accuracy"][::10] == [scores["accuracy"], 1]


def test_predict_keeps_names_as_text_and_survives_an_unreadable_image(
    runs, awkward_task, tmp_path, monkeypatch, capsys
):
    shutil.copytree(awkward_task / "test", tmp_path / "-images")
    (tmp_path / "-images" / "cut.png").write_bytes(b"\x89PNG\r\n")
    monkeypatch.chdir(tmp_path)
    assert main(["predict", str(runs / "concept_uda"), "./-images", "--out", "out.csv"]) == 1
    assert "cut.png" in capsys.readouterr().err
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.reader(stream))
    assert len(rows) == 1 + TEST_IMAGES and rows[0][3] == f"'{AWKWARD_CONCEPT}"
    assert f"'{AWKWARD_CLASS}" in {row[1] for row in rows}
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", "cut", "missing, damaged"),
        ("model.json", "{", "damaged"),
        ("model.json", '{"version": 99}', "Upgrade conceptshift"),
    ],
)
def test_a_damaged_model_is_named(runs, image, tmp_path, capsys, file, content, message):
    shutil.copytree(runs / "rce" / "model", tmp_path / "model")
    (tmp_path / "model" / file).write_text(content)
    assert main(["predict", str(tmp_path), str(image), "--out", str(tmp_path / "out.csv")]) == 2
    assert message in capsys.readouterr().err


def test_the_diagnosis_needs_no_target_labels(model, test_set, awkward_task):
    target = open_images(str(awkward_task / "target"))
    diagnosis = diagnose(model, test_set, target)
    assert diagnosis.divergence == diagnose(model, test_set, target.without_labels()).divergence
    predicted = torch.tensor(
        [list(answer.concepts.values()) for answer in model.predict(map(test_set.image, range(22)))]
    )
    distance = (predicted - torch.tensor(model.aligned(test_set).concepts)).norm(dim=1).mean()
    assert diagnosis.concept_error == pytest.approx(distance.item(), abs=1e-5)
    assert diagnosis.source_error_with_true_concepts == 0 and diagnosis.warning is None


def test_the_proxy_distance_follows_the_bayes_error():
    first, second = np.random.default_rng(0).normal(size=(2, 2000, 3))
    assert proxy_distance(first, second) < 0.1
    # Unit Gaussians 2 apart are confused 15.87% of the time.
    assert proxy_distance(first, second + np.array([2, 0, 0])) == pytest.approx(2 * (1 - 2 * 0.1587), abs=0.08)


@pytest.mark.parametrize(
    ("classes", "predicted", "warns"),
    [(10, [3] * 70 + [*range(10)] * 3, True), (2, [1] * 100, True), (10, [*range(10)] * 10, False), (10, [4], False)],
)
def test_collapse_is_noticed(classes, predicted, warns):
    warning = collapse_warning(np.eye(classes)[predicted], np.arange(classes), tuple("abcdefghij"))
    assert bool(warning) == warns


def test_tensorboard_has_the_galleries_histograms_projector_and_settings(runs):
    folder = runs / "concept_uda" / "tensorboard"
    events = EventAccumulator(str(folder)).Reload()
    assert events.Tags()["images"] == ["prototypes"]
    assert {"concepts_source/curl", "concepts_target/curl"} <= set(events.Tags()["histograms"])
    assert b"concept_uda.randint" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    assert np.loadtxt(folder / "00120" / "concepts" / "tensors.tsv").shape == (96 + 64, 3)
    metrics = metrics_of(runs / "concept_uda")
    assert metrics["accuracy_if_selected_by"]["last"] == metrics["target"]["accuracy"] <= metrics["oracle"]["accuracy"]
