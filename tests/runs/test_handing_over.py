"""What a `model/` folder carries when it leaves its run, and what it does not."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from data_shards import open_images
from tests.support import REPOSITORY, TEST_IMAGES, TINY_RUN, contents, launcher, run, start_warm
from trainer.commands.cli import main
from trainer.storage.model import Verdict, read_description, save_description

POOR = {"verdict": "poor", "summary": "It is probably right on 31%.", "advice": "Do not rely on it."}


def make_poor(run_dir, **changes):
    description = read_description(run_dir / "model")
    save_description(run_dir / "model", description.model_copy(update={"verdict": Verdict(**POOR)} | changes))


def test_a_poor_verdict_is_said_by_a_copy_and_stands_in_its_export(copy, picture, tmp_path, capsys):
    assert main(["predict", str(copy), str(picture), f"--out={tmp_path / 'out.csv'}"]) == 0
    assert "poor" not in capsys.readouterr().err.replace(str(tmp_path), "")
    make_poor(copy)
    handed = str(shutil.copytree(copy / "model", tmp_path / "handed"))
    assert main(["predict", handed, str(picture), f"--out={tmp_path / 'out.csv'}"]) == 0
    assert "was poor. It is probably right on 31%. Do not rely on it." in capsys.readouterr().err
    assert main(["export", handed, f"--out={tmp_path / 'model.pt2'}"]) == 0
    torch.export.load(tmp_path / "model.pt2", extra_files=(extra := {"conceptshift.json": ""}))
    assert json.loads(extra["conceptshift.json"])["verdict"].items() >= POOR.items()


def test_an_earlier_model_takes_its_verdict_from_its_run(copy):
    make_poor(copy, verdict=None, version=3)
    (copy / "metrics.json").write_text(json.dumps({"selected_step": 2, "adaptation": POOR}))
    assert trainer.load(copy).verdict.verdict == "poor"


def test_the_model_holds_no_images_hash_and_its_run_leaves_them_out_of_scores(task, tmp_path, capsys):
    run(
        task, tmp_path / "run", TINY_RUN | {"data.target": task / "target", "data.shots": 1, "data.validation_shots": 0}
    )
    model, stored = trainer.load(tmp_path / "run"), b"".join(contents(tmp_path / "run/model").values())
    assert len(model.description.few_shot_images) == 4
    for content_id in map(
        np.uint64, [*model.description.few_shot_images, *open_images(str(task / "source")).content_ids]
    ):
        assert str(content_id).encode() not in stored and content_id.tobytes() not in stored
    assert model.evaluate(task / "target")["test_images_left_out"] == 4
    assert model.evaluate(str(task / "source"))["training_accuracy"]
    assert model.evaluate([task / "source", task / "test"])["n"] == TEST_IMAGES
    assert main(["evaluate", str(shutil.copytree(model.folder, tmp_path / "a/model")), str(task / "target")]) == 0
    assert "4 labelled target images" in capsys.readouterr().err


def test_a_copy_reports_on_its_own_images_or_on_those_given(task, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(own := shutil.copytree(task, tmp_path / "task"), "run", TINY_RUN)
    shutil.copytree("run/model", "model")
    for file in ("config.yaml", "metrics.json"):  # another program's
        (tmp_path / file).write_text("data: {source: elsewhere}")
    assert trainer.load("model").evaluate(own / "test")["n"] == TEST_IMAGES
    (tmp_path / "metrics.json").unlink()
    assert main(["report", "model", "--out=report.html"]) == 0
    shutil.rmtree(own)
    assert main(["report", "model", "--out=report.html"]) == 2 and "give --root, --source" in capsys.readouterr().err
    assert main(["report", "model", "--out=report.html", f"--target={task / 'target'}"]) == 0
    assert "What each concept means" in (tmp_path / "report.html").read_text()


def test_deep_images_reach_the_model_on_the_scale_that_trained_it(task, tmp_path):
    chance = np.random.default_rng(0)
    for name, level in (("dim", 6000), ("bright", 12000)):
        (tmp_path / "source" / name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(chance.integers(level - 500, level, (16, 16), np.uint16)).save(
                tmp_path / f"source/{name}/{number}.png"
            )
    run(task, tmp_path / "run", TINY_RUN | {"data.source": tmp_path / "source"})
    model = trainer.load(shutil.copytree(tmp_path / "run/model", tmp_path / "handed"))
    black, white = model.description.conversion.levels
    file = tmp_path / "source/dim/0.png"
    expected = (np.asarray(Image.open(file)).mean() - black) / (white - black)
    assert expected < 0.6
    for given in (file, Image.open(file)):
        assert model.pixels(given).mean() == pytest.approx(expected, abs=0.01)
    (batch,) = model.pass_over(open_images(str(file.parent)))  # by themselves, these would get another scale
    assert batch.views["eval"].mean() == pytest.approx(expected, abs=0.01)


def test_two_ranks_write_the_predictions_of_one(tiny_run, task, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    words = [
        "predict",
        str(tiny_run),
        str(task),
        str(tmp_path / "broken.png"),
        "--unfamiliar",
    ]
    assert main([*words, f"--out={tmp_path / 'one.csv'}"]) == 1
    script = str(REPOSITORY / "trainer/main.py")
    start_warm([*launcher("cpu", 2), script, *words, f"--out={tmp_path / 'two.csv'}"], tmp_path / "log").wait(
        timeout=300
    )
    assert "Wrote 182 predictions" in (log := (tmp_path / "log").read_text()) and log.count("broken.png: ") == 1
    assert (tmp_path / "two.csv").read_bytes() == (tmp_path / "one.csv").read_bytes()
