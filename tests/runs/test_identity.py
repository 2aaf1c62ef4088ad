"""A run stays the experiment that it was, and says so when its files are not what they were."""

import json
import os
import shutil
import stat

import pytest
import torch
from safetensors.torch import load_file, save_file

import trainer
from tests.support import TINY_RUN, checkpoints_of, contents, flags, metrics_of, run
from trainer.commands.cli import main
from trainer.plumbing.files import json_digest
from trainer.recipes.loading import load_config


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


def as_first_released(folder):
    """Takes out the record and the model's checksums."""

    def old_checkpoint(state):
        del state["own_sha256"]
        state["notes"] = {k: state["notes"][k] for k in ("fingerprints", "test_fingerprint", "speed", "evaluations")}
        state["own_sha256"] = json_digest(state)

    def old_model(model):
        for key in ("own_sha256", "weights_sha256", "steps", "fingerprints"):
            del model[key]
        model["version"] = 1

    for checkpoint in checkpoints_of(folder):
        edit_json(checkpoint / "state.json", old_checkpoint)
    edit_json(folder / "model/model.json", old_model)


def resume(folder, *more):
    return main(["train", f"--config={folder / 'config.yaml'}", *more])


def test_only_a_config_in_its_run_folder_stands_for_that_folder(copy, tiny_run, tmp_path):
    shutil.copy(copy / "config.yaml", tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "longer.yaml").write_text("extends: copy/config.yaml\nsteps: 9")
    assert load_config([f"--config={tmp_path / 'config.yaml'}"]).run_dir == str(tiny_run)
    assert load_config([f"--config={tmp_path / 'longer.yaml'}"]).run_dir == str(copy)
    assert load_config([f"--config={copy / 'config.yaml'}", "--run_dir=other"]).run_dir == "other"


def test_a_run_goes_on_with_moved_data_and_without_its_config(copy, task, tmp_path):
    (copy / "config.yaml").unlink()
    assert run(shutil.copytree(task, tmp_path / "moved"), copy, TINY_RUN | {"steps": 3})["resumed_from_step"] == 2
    assert resume(copy, f"--data.source={task / 'target'}") == 2


def test_a_model_is_not_trained_over_when_all_else_is_gone(copy, capsys):
    shutil.rmtree(copy / "checkpoints")
    (copy / "metrics.json").unlink()
    assert resume(copy) == 2 and "checkpoints are gone" in capsys.readouterr().err


def test_another_loader_is_said_to_round_differently(copy, capsys):
    assert resume(copy, "--steps=3", "--loader=workers", "--workers=0") == 0
    assert "not bit for bit as an unbroken one would: loader was memory" in capsys.readouterr().err


def test_a_run_without_a_record_shows_edits_by_its_results_and_keeps_its_names(copy, capsys):
    as_first_released(copy)
    edit_json(copy / "model/model.json", lambda model: model.update(given_names={"concept_1": "loop"}))
    text = (copy / "config.yaml").read_text()
    for edit in (("seed: 0", "seed: 5"), ("head_width: 16", "head_width: 8")):
        (copy / "config.yaml").write_text(text.replace(*edit))
        assert resume(copy) == 2 and "another experiment" in capsys.readouterr().err
    (copy / "config.yaml").write_text(text)
    assert resume(copy, "--steps=3") == 0 and metrics_of(copy)["resumed_from_step"] == 2
    assert trainer.load(copy).concept_names == ("concept_0", "loop", "concept_2")


def test_a_stopped_run_without_a_record_predicts_while_its_data_is_there(copy, picture, capsys):
    answer = trainer.load(copy).predict(picture)
    as_first_released(copy)
    shutil.rmtree(copy / "model")
    assert trainer.load(copy).predict(picture) == answer
    (copy / "config.yaml").write_text((copy / "config.yaml").read_text().replace("/source\n", "/target\n"))
    assert main(["explain", str(copy), str(picture)]) == 2 and "That data has changed" in capsys.readouterr().err


def test_weights_without_a_checksum_must_be_finite(copy, capsys):
    as_first_released(copy)
    weights = load_file(copy / "model/model.safetensors")
    next(tensor for tensor in weights.values() if tensor.ndim == 2)[0, 0] = torch.nan
    save_file(weights, copy / "model/model.safetensors")
    assert main(["name", str(copy), "concept_0=x"]) == 2 and "not finite" in capsys.readouterr().err


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.update(method="gone"),
        lambda model: model.update(version="2"),
        lambda model: model.update(few_shot_images=[-1]),
        lambda model: model.update(given_names={"concept_0": "concept_1"}),
        lambda model: model["settings"].update(head_width=-1),
        lambda model: model["settings"].update(head_width=7),
        lambda model: model["spec"].update(image_size=0),
        lambda model: model["spec"].update(class_names=[]),
        lambda model: model["spec"].update(class_names=["a", "a", "b", "c"]),
        lambda model: model["spec"].update(concept_groups=["extra"] * 9),
        lambda model: model["spec"].update(backbone="org/net", architecture={"model_type": 3}),
        lambda model: model["view"].update(crop_fraction=-1),
    ],
)
def test_bad_values_in_a_description_without_a_checksum_are_named(copy, picture, capsys, change):
    as_first_released(copy)
    edit_json(copy / "model/model.json", change)
    assert main(["explain", str(copy), str(picture)]) == 2
    assert "model.json" in capsys.readouterr().err


def test_swapped_class_names_are_found_and_training_again_mends_them(copy, picture, capsys):
    answer = trainer.load(copy).predict(picture)
    edit_json(copy / "model/model.json", lambda model: model["spec"]["class_names"].reverse())
    assert main(["explain", str(copy), str(picture)]) == 2 and "checksum" in capsys.readouterr().err
    assert resume(copy) == 0 and trainer.load(copy).predict(picture) == answer


def test_a_damaged_model_is_no_starting_point(copy, task, tmp_path, capsys):
    os.truncate(copy / "model/model.safetensors", 50)
    assert main(["train", *flags(task, tmp_path / "next", TINY_RUN | {"init": copy})]) == 2
    assert "damaged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["metrics.json", "model/names.json", "model/model.json"])
@pytest.mark.parametrize("text", ["[]", "", '{"version": 1, "working_directory": 3}', "[" * 5000], ids=range(4))
def test_a_damaged_file_is_named(copy, tmp_path, capsys, name, text):
    (copy / name).write_text(text)
    assert main(["report", str(copy), f"--out={tmp_path / 'report.html'}"]) == 2
    assert f"{name} is damaged" in capsys.readouterr().err


def test_a_stopped_run_answers_with_the_model_that_it_would_have_chosen(task, picture, tmp_path, capsys):
    choosing = {"select": "information", "data.target": task / "target", "eval_every": 1, "checkpoint_every": 1}
    step = run(task, tmp_path, TINY_RUN | choosing | {"steps": 3})["selected_step"]
    finished, earlier = trainer.load(tmp_path), trainer.load(checkpoints_of(tmp_path)[-2])
    answer = finished.predict(picture)
    shutil.rmtree(tmp_path / "model")
    assert main(["explain", str(tmp_path), str(picture)]) == 0 and f"step {step} of 3" in capsys.readouterr().err
    stopped = trainer.load(tmp_path)
    stopped.model.divide_logits(finished.description.temperature)  # only a finished run is calibrated
    assert stopped.predict(picture) == answer
    os.truncate(checkpoints_of(tmp_path)[-1] / "selected.safetensors", 9)
    before = contents(tmp_path)
    assert trainer.load(tmp_path).predict(picture) == earlier.predict(picture) and contents(tmp_path) == before


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_the_umask_decides_who_may_read(task, tmp_path, umask):
    before = os.umask(umask)
    try:
        run(task, tmp_path, TINY_RUN)
        trainer.load(tmp_path).name_concepts({"concept_0": "loop"})
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_the_report_knows_the_training_images(task, tmp_path, monkeypatch, capsys):
    def report(*more):
        status = main(["report", str(tmp_path / "run"), f"--out={page}", *more])
        return capsys.readouterr().err if status else page.read_text()

    page = tmp_path / "report.html"
    shutil.copytree(task / "test", tmp_path / "home/src")
    shutil.copytree(task / "target", tmp_path / "away/src")
    monkeypatch.chdir(tmp_path / "home")
    run(task, tmp_path / "run", TINY_RUN | {"data.source": "src"})
    monkeypatch.chdir(tmp_path / "away")
    said = report("--test=src")
    assert "learned from 22 labelled" in said and "Scored on 64" in said and "played no part" in said
    said = report("--test=../home/src")
    assert "this is training accuracy" in said and "played no part" not in said
    shutil.rmtree(tmp_path / "home/src")
    assert "holds other images or labels than the model was trained on" in report()
    said = report("--source=src", f"--test={task / 'test'}")
    assert "are not those that the model was trained on" in said and "this is training accuracy" in said
    (tmp_path / "run/image_hashes.safetensors").unlink()
    assert "cannot be checked" in report("--source=src", f"--test={task / 'test'}")
