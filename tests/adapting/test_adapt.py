"""`conceptshift adapt` and `--init`, as a user runs them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression

import trainer
from data_shards import open_images
from tests.support import assert_same_state, checkpoints_of, metrics_of, run, state_of
from trainer.commands.cli import main
from trainer.errors import InputError
from trainer.features.table import FeaturePass, FeatureTable

UNTINTED = "--network.instance_norm=true"  # a random network sees little but the domains' tints
WELL_OVER_CHANCE = 0.55  # of four classes, on random features


@pytest.fixture(scope="module")
def adapt(task, dinov2):
    def command(run_dir, *more, target=task / "target"):
        small = [f"--backbone={dinov2}", "--data.image_size=32", "--steps=150", "--batch_size=32", "--precision=fp32"]
        small += [UNTINTED, "--adapt.class_names=never", "--adapt.parts=never"]  # test_parts.py has the other head
        given = [str(task / "source"), str(target), f"--data.test={task / 'test'}", f"--run_dir={run_dir}"]
        assert main(["adapt", *given, *small, *more]) == 0
        return metrics_of(run_dir)

    return command


@pytest.fixture(scope="module")
def adapted(adapt, task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    adapt(folder, f"--data.concepts={task / 'concepts.csv'}", "--checkpoint_every=100")
    return folder


def weights_of(run_dir):
    return load_file(run_dir / "model/model.safetensors")


def test_pixels_give_the_answers_of_stored_features(adapted, task, tmp_path):
    assert main(["predict", str(adapted), str(task / "test"), f"--out={tmp_path / 'out.csv'}"]) == 0
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0])[:6] == ["path", "label", "confidence", "round", "straight", "curl"]
    accuracy = np.mean([f"/{row['label']}/" in row["path"] for row in rows])
    assert accuracy == pytest.approx(metrics_of(adapted)["target"]["accuracy"]) and accuracy > WELL_OVER_CHANCE
    alone = trainer.load(adapted).predict(rows[0]["path"])[0]
    assert alone.confidence == pytest.approx(float(rows[0]["confidence"]), abs=1e-3)


@pytest.mark.parametrize("flag", ["--precision=bf16", pytest.param("--device=cuda", marks=pytest.mark.gpu)])
def test_half_precision_only_rounds_the_predictions(adapted, task, tmp_path, flag):
    def values(flag):
        assert main(["predict", str(adapted), str(task / "test"), flag, f"--out={tmp_path / flag}.csv"]) == 0
        with Path(f"{tmp_path / flag}.csv").open(encoding="utf-8-sig") as file:
            return np.array([row[2:] for row in csv.reader(file)][1:], float)

    assert 1e-5 < np.abs(values(flag) - values("--device=cpu")).mean() < 0.01


def test_it_is_an_ordinary_run(adapted, task, tmp_path):
    assert main(["evaluate", str(adapted), str(task / "test")]) == 0
    assert main(["report", str(adapted), f"--out={tmp_path / 'report.html'}"]) == 0
    assert "What each concept means" in (tmp_path / "report.html").read_text()
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(adapted), f"--out={tmp_path / 'model.onnx'}"]) == 0
    images = torch.rand(3, 3, 32, 32)
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(exported, trainer.load(adapted, "cpu").model(images).logits.softmax(1), atol=1e-3)


def test_resuming_is_exact_and_does_not_label_again(adapt, adapted, task, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.methods._pseudo_labels.label_target", None)
    copy = shutil.copytree(adapted, tmp_path / "copy")
    shutil.rmtree(checkpoints_of(copy)[-1])
    assert adapt(copy, f"--data.concepts={task / 'concepts.csv'}")["resumed_from_step"] == 100
    assert_same_state(copy, adapted)
    assert metrics_of(copy)["adaptation"] == metrics_of(adapted)["adaptation"]


def test_the_targets_folder_names_change_nothing(adapt, adapted, task, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in task.glob("target/*/*.png"):
        shutil.copy(file, tmp_path / "flat")
    adapt(tmp_path / "run", f"--data.concepts={task / 'concepts.csv'}", target=tmp_path / "flat")
    assert_same_state(tmp_path / "run", adapted)


@pytest.mark.parametrize("more", [[], ["--data.shots=2"], ["--adapt.shares=[zero=1, one=1, two=1, three=1]"]])
def test_it_learns_without_concept_labels(adapt, tmp_path, more):
    assert adapt(tmp_path, *more)["target"]["accuracy"] > WELL_OVER_CHANCE


def test_with_few_images_the_head_answers_new_ones_more_as_the_labellers_probe_does(adapt, task, tmp_path):
    agreement, new = {}, open_images(task / "test")
    for weight in (0, 3):
        adapt(folder := tmp_path / str(weight), f"--adapt.lambda_probe={weight}")
        predictor, state = trainer.load(folder, "cpu"), state_of(folder)
        backbone = predictor.model.first_backbone()
        rows = FeatureTable(backbone, predictor.view, [new], FeaturePass(predictor.device)).of(new)
        probe = (backbone(rows) @ state["probe_weight"] + state["probe_bias"]).softmax(1)[
            :, state["kind_classes"].argsort()
        ]
        assert (probe.argmax(1).numpy() == new.labels).mean() > WELL_OVER_CHANCE
        logits = predictor.model(rows).logits * predictor.description.temperature  # as trained
        agreement[weight] = float(torch.minimum(logits.softmax(1), probe).sum(1).mean())
    assert agreement[3] > agreement[0] + 0.03


def test_micro_batches_change_nothing_or_are_refused(adapt, adapted, task, tmp_path):
    adapt(tmp_path / "adapt", f"--data.concepts={task / 'concepts.csv'}", "--accumulate=4")
    assert_same_state(tmp_path / "adapt", adapted)
    for method in ("rce", "unified"):
        with pytest.raises(InputError, match=f"accumulate: {method} compares the images"):
            run(task, tmp_path / method, {"method": method, "accumulate": 2})


@pytest.mark.parametrize(
    ("shares", "said"),
    [("[zer=1]", "no class 'zer'. Did you mean"), ("[one=0]", "every share"), ("[one=-1]", "not a class and a number")],
)
def test_shares_that_cannot_be_are_refused(task, tmp_path, shares, said):
    with pytest.raises(InputError, match=said):
        run(task, tmp_path, {"method": "adapt", "adapt.shares": shares})


def test_the_run_and_its_report_say_what_happened(adapted, tmp_path):
    said = metrics_of(adapted)["adaptation"]
    assert WELL_OVER_CHANCE < said["source_accuracy"] <= 1 and said["teachers"] == ["probe"]
    assert "redder" in said["domains"]["said"] and "concept table" not in said["advice"]
    assert sum(said["domains"]["target"]["shares"].values()) == pytest.approx(1, abs=1e-3)
    assert main(["report", str(adapted), f"--out={tmp_path / 'report.html'}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "redder" in page and f"<b>{said['source_accuracy']:.0%}</b> of each class" in page


def test_a_missing_argument_is_explained(capsys):
    assert main(["adapt", "labelled"]) == main(["adapt", "--steps", "3"]) == 2
    assert "conceptshift adapt SOURCE TARGET" in capsys.readouterr().err


def test_the_second_stage_starts_as_the_first_ended_and_moves_the_backbone(adapted, task, tmp_path):
    def finetune(name, *more):
        data = [f"--data.{part}={task / part}" for part in ("source", "target", "test")]
        flags = ["--config=finetune", f"--init={adapted}", f"--data.concepts={task / 'concepts.csv'}", *data, *more]
        assert main(["train", *flags, UNTINTED, f"--run_dir={tmp_path / name}"]) == 0
        return weights_of(tmp_path / name)

    first = weights_of(adapted)
    torch.testing.assert_close(finetune("still", "--steps=1", "--optim.lr=1e-12"), first)
    assert not metrics_of(tmp_path / "still")["init"]["not_taken"]
    moved = finetune("moved", "--steps=20")
    assert not torch.equal(moved["backbone.net.layernorm.weight"], first["backbone.net.layernorm.weight"])
    assert metrics_of(tmp_path / "moved")["target"]["accuracy"] >= metrics_of(adapted)["target"]["accuracy"]


def test_init_takes_what_fits_and_says_so(task, tmp_path):
    run(task, tmp_path / "first", {"method": "source_target"})
    settings = {"init": tmp_path / "first", "steps": 1, "optim.lr": 1e-12, "network.batch_norm": "frozen"}
    said = run(task, tmp_path / "second", settings)["init"]
    assert said["taken"] == ["backbone"] and "head" in said["not_taken"]
    first, second = weights_of(tmp_path / "first"), weights_of(tmp_path / "second")
    backbone = [name for name in first if name.startswith("backbone.")]
    torch.testing.assert_close([second[name] for name in backbone], [first[name] for name in backbone])
    with pytest.raises(InputError, match="init: nothing of"):
        run(task, tmp_path / "other", settings | {"backbone": "compact"})
    shutil.rmtree(tmp_path / "first")
    assert run(task, tmp_path / "second", settings | {"steps": 2})["init"] == said
    with pytest.raises(InputError, match="init: "):
        run(task, tmp_path / "fourth", settings)


def test_real_photos_with_the_defaults(real_data, tmp_path, monkeypatch):
    from trainer.words.naming import read_vocabulary

    # Embedding every phrase that might name a concept would take a third of the run.
    monkeypatch.setattr("trainer.words.naming.read_vocabulary", lambda *given: read_vocabulary(*given)[::10])
    for domain, count in (("amazon", 12), ("webcam", 14)):
        for name in ("desktop_computer", "laptop_computer", "monitor", "keyboard"):
            (tmp_path / domain / name).mkdir(parents=True)
            for file in sorted((real_data / "office31" / domain / name).iterdir())[:count]:
                shutil.copy(file, tmp_path / domain / name)
    source, target = tmp_path / "amazon", tmp_path / "webcam"
    assert main(["adapt", str(source), str(target), f"--data.test={target}", f"--run_dir={tmp_path / 'run'}"]) == 0
    predictor, sets = trainer.load(tmp_path / "run", "cpu"), [open_images(source), open_images(target)]
    model = predictor.model
    table = FeatureTable(model.first_backbone(), predictor.view, sets, FeaturePass(predictor.device))
    labelled, new = ((F.normalize(table.of(images)[:, :384], dim=1), images.labels) for images in sets)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["adaptation"]["teachers"] == ["probe", "names"]
    assert metrics["kernels"] == "native" and table.computed == 0
    assert metrics["target"]["accuracy"] >= LogisticRegression(C=30).fit(*labelled).score(*new)
    code = model.encode(table.of(sets[1]))
    own = model.decide(code)
    swapped = model.decide(code, own.concepts.roll(1, 0), torch.ones_like(own.concepts, dtype=torch.bool))
    assert (swapped.logits.argmax(1) == own.logits.argmax(1).roll(1)).float().mean() >= 0.95
