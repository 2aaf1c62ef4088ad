"""A finished run's model is whole: it has the verdict, gives the recorded scores, and needs no earlier weights."""

import shutil

import pytest
import timm
from safetensors.torch import save_file

import trainer
from tests.support import NO_NAMES, assert_same_state, run
from trainer.commands.cli import main


def test_the_model_has_the_runs_verdict_and_gives_its_scores(task, tmp_path):
    (tmp_path / "table.csv").write_text("class,form\nzero,round\none,thin\ntwo,bent\nthree,bent\n")
    metrics = run(task, tmp_path / "run", {"data.concepts": tmp_path / "table.csv"})
    model = trainer.load(shutil.copytree(tmp_path / "run/model", tmp_path / "handed"))
    assert model.verdict.summary == metrics["verdict"]["summary"] and model.categories
    scores = model.evaluate(model.image_set(task / "test", concepts=tmp_path / "table.csv"))
    for name in ("accuracy", "calibration_error", "concept_auc", "concept_f1"):
        assert scores[name] == pytest.approx(metrics["target"][name], abs=1e-5)
    assert main(["report", str(tmp_path / "handed"), f"--out={tmp_path / 'report.html'}"]) == 0
    assert f"Verdict: {model.verdict.verdict}" in (tmp_path / "report.html").read_text()


def test_adapt_goes_on_after_its_backbones_folder_has_moved(task, dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dinov2, "backbone")
    settings = {"backbone": "backbone", "data.image_size": 32, "steps": 2, "run_dir": "run"} | NO_NAMES
    first = trainer.adapt(task / "source", task / "target", **settings)
    onward = ["adapt", str(task / "test"), "--init=run/model", "--steps=2", "--adapt.class_names=never"]
    assert main([*onward, "--run_dir=before"]) == 0
    shutil.move("backbone", "elsewhere")
    assert main([*onward, "--run_dir=after"]) == 0
    assert_same_state(tmp_path / "before", tmp_path / "after")
    again = trainer.adapt(task / "source", task / "target", **settings)
    assert again.description.weights_sha256 == first.description.weights_sha256


def test_a_run_resumes_without_the_file_of_weights_that_it_began_from(task, tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), file := tmp_path / "own.safetensors")
    settings = {"backbone": "test_resnet", "network.weights": file, "data.image_size": 32, "optim.schedule": "constant"}
    settings |= {"method": "source_target", "data.target": "null", "data.test": "null", "steps": 2}
    run(task, tmp_path / "unbroken", settings)
    run(task, tmp_path / "broken", settings | {"steps": 1})
    file.unlink()
    run(task, tmp_path / "broken", settings)
    assert_same_state(tmp_path / "unbroken", tmp_path / "broken")
