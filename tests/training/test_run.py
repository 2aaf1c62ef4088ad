"""Whole runs in one process."""

import csv
import json
import shutil
import subprocess

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from tests.support import (
    ACCELERATE,
    CLASSES,
    REPOSITORY,
    TEST_IMAGES,
    assert_same_state,
    environment,
    flags,
    metrics_of,
    run,
    state_of,
)
from trainer.commands.cli import main

LEARNS = {"steps": 160, "batch_size": 16, "optim.lr": 0.003, "concept_uda.embedding_size": 64}


@pytest.fixture(scope="module")
def trained(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(task, folder, LEARNS | {"log_every": 40, "eval_every": 80})
    return folder


def test_the_demo_runs_from_the_launcher_in_any_folder(tmp_path):
    command = [*ACCELERATE, str(REPOSITORY / "trainer" / "main.py"), "--steps", "12"]
    result = subprocess.run(command, cwd=tmp_path, env=environment(PYTHONPATH=""), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = "native" if shutil.which("g++") else "fallback"
    assert (
        f"engine single, world size 1, device cpu, precision fp32, threads 1, loader memory, kernels {kernels}"
        in result.stdout
    )
    names = {path.name for path in (tmp_path / "runs" / "demo").iterdir()}
    assert {"config.yaml", "metrics.json", "tensorboard", "checkpoints", "model"} <= names


def test_it_learns_and_reports(trained):
    metrics = metrics_of(trained)
    assert (metrics["engine"], metrics["world_size"], metrics["resumed_from_step"]) == ("single", 1, 0)
    assert metrics["images_per_second"] * metrics["seconds_per_step"] == pytest.approx(32)
    target = metrics["target"]
    assert target["n"] == TEST_IMAGES and target["accuracy"] > 0.85
    assert target["concept_f1"] > target["concept_f1_always_absent"] + 0.3


def test_tensorboard_has_every_curve(trained):
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    losses = {f"loss/{name}" for name in ("class", "concept", "discriminator", "total")}
    others = {"train/discriminator_accuracy", "train/gate_open", "speed/images_per_second", "speed/data_wait_share"}
    assert losses | others | {"target/accuracy", "target/concept_f1"} <= set(events.Tags()["scalars"])
    curve = events.Scalars("loss/class")
    assert [point.step for point in curve] == [40, 80, 120, 160] and curve[-1].value < curve[0].value


def test_evaluate_and_predict_agree_with_training(trained, task, tmp_path, capsys):
    assert main(["evaluate", str(trained), str(task / "test"), "--concepts", str(task / "concepts.csv")]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores == metrics_of(trained)["target"]

    assert main(["predict", str(trained), str(task / "test"), "--out", str(tmp_path / "out.csv")]) == 0
    with (tmp_path / "out.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert list(rows[0]) == ["path", "label", "confidence", "round", "straight", "curl"]
    right = [f"/{row['label']}/" in row["path"] for row in rows]
    assert len(right) == TEST_IMAGES and sum(right) / TEST_IMAGES == scores["accuracy"]
    (answer,) = trainer.load(trained).predict(rows[0]["path"])
    assert answer.confidence == pytest.approx(float(rows[0]["confidence"]), abs=1e-5)


def test_the_seed_decides_the_weights(task, tmp_path):
    for name, seed in (("first", 0), ("again", 0), ("other", 1)):
        run(task, tmp_path / name, {"seed": seed, "concept_uda.randint": 0.3})
    assert_same_state(tmp_path / "first", tmp_path / "again")
    first, other = (state_of(tmp_path / name)["model.head.weight"] for name in ("first", "other"))
    assert not torch.equal(first, other)


def test_target_labels_change_no_weight(task, tmp_path):
    for domain in ("target", "test"):
        for number, file in enumerate(sorted((task / domain).rglob("*.png"))):
            folder = tmp_path / "relabelled" / domain / CLASSES[number % 3]
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
    wrong = {f"data.{domain}": tmp_path / "relabelled" / domain for domain in ("target", "test")}
    settings = {"eval_every": 2, "select": "information", "concept_uda.alignment": "uncapped"}
    honest, lied = run(task, tmp_path / "honest", settings), run(task, tmp_path / "lied", settings | wrong)
    assert honest["target"]["class_accuracy"] != lied["target"]["class_accuracy"]
    assert_same_state(tmp_path / "honest", tmp_path / "lied")
    stored = [(tmp_path / name / "model" / "model.safetensors").read_bytes() for name in ("honest", "lied")]
    assert stored[0] == stored[1]


def test_a_target_without_any_labels_trains(task, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in (task / "target").rglob("*.png"):
        shutil.copy(file, tmp_path / "flat")
    metrics = run(task, tmp_path / "run", {"data.target": tmp_path / "flat", "data.test": "null", "backbone": "auto"})
    assert "target" not in metrics and "oracle" not in metrics
    run(task, tmp_path / "labelled")
    assert_same_state(tmp_path / "run", tmp_path / "labelled")


@pytest.mark.parametrize("loader", ["workers", "dali"])
def test_other_loaders_train_alike(trained, task, tmp_path, loader):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    settings = LEARNS | {"loader": loader, "workers": 1}
    metrics, expected = run(task, tmp_path, settings), metrics_of(trained)
    assert metrics["loader"] == loader
    assert abs(metrics["target"]["accuracy"] - expected["target"]["accuracy"]) < 2.5 / TEST_IMAGES


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.target": "no/such/folder"}, "data.target: "),
        ({"data.concepts": "null"}, "has no concept labels"),
        ({"data.concepts": "absent.csv"}, "data.concepts: there is no file absent.csv"),
        ({"data.target": "null"}, "concept_uda needs unlabelled target images"),
        ({"data.shots": 1}, "concept_uda uses no labelled target images"),
        ({"backbone": "resnet188"}, "Did you mean resnet18?"),
        ({"backbone": "lenet"}, "data.image_size: lenet cannot take 16 pixels"),
        ({"accumulate": 3}, "Use a multiple of 3"),
        ({"distributed.offload_optimizer": True}, "needs ZeRO"),
        ({"data.absent_classes": "[tow]"}, "Did you mean two?"),
        ({"method": "senn", "compile": True}, "senn cannot be compiled"),
        ({"method": "botcl", "backbone": "compact"}, "nothing to attend to"),
        ({"method": "mcd", "network.frozen_layers": 5}, "Leave a layer unfrozen"),
        ({"method": "unified", "data.concepts": "null", "unified.discovered": 0}, "unified.discovered is 0"),
        ({"method": "zero_shot"}, "need a transformers CLIP"),
        ({"data.development": 64}, "would hold out all 64 images"),
    ],
)
def test_mistakes_are_refused_before_training(task, tmp_path, capsys, changes, message):
    assert main(["train", *flags(task, tmp_path, changes)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "tensorboard").exists()
    assert run(task, tmp_path, {"steps": 1})["steps"] == 1  # the failed start has not spoilt the folder


@pytest.mark.parametrize("domain", ["target", "test"])
def test_class_names_that_differ_are_refused(task, tmp_path, capsys, domain):
    shutil.copytree(task / domain, tmp_path / domain)
    (tmp_path / domain / "two").rename(tmp_path / domain / "deux")
    assert main(["train", *flags(task, tmp_path / "run", {f"data.{domain}": tmp_path / domain})]) == 2
    error = capsys.readouterr().err
    assert f"data.{domain}" in error and "deux" in error and "two" in error


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("WORLD_SIZE", "3", "cannot be cut evenly among 3 ranks"),
        ("ACCELERATE_MIXED_PRECISION", "bf16", "asks for bf16, but precision is fp32"),
        ("ACCELERATE_USE_FSDP", "true", "FSDP"),
        ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4", "Add --accumulate 4"),
        ("SLURM_STEP_NUM_TASKS", "2", "each run alone"),
    ],
)
def test_what_the_launcher_cannot_have_is_refused(task, tmp_path, capsys, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    assert main(["train", *flags(task, tmp_path, {"precision": "fp32"})]) == 2
    assert message in capsys.readouterr().err


def test_a_method_that_will_not_adapt_says_so(task, tmp_path, capsys):
    assert main(["train", *flags(task, tmp_path, {"method": "rce", "steps": 1})]) == 0
    assert "rce will not adapt" in capsys.readouterr().err


def test_a_test_set_can_be_added_or_changed_after_training(task, tmp_path):
    settings = {"eval_every": 2, "select": "information"}
    assert "target" not in run(task, tmp_path / "late", settings | {"data.test": "null"})
    assert run(task, tmp_path / "late", settings)["target"] == run(task, tmp_path / "early", settings)["target"]
    changed = run(task, tmp_path / "early", settings | {"data.test": task / "target"})
    assert changed["target"]["n"] == 64 and "oracle" not in changed
