"""A run goes on only from what is its own, and needs nothing that it already holds."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
import trainer.config
from data_shards import open_images
from tests.support import CONCEPTS, contents, flags, metrics_of, run
from trainer.commands.cli import main
from trainer.engine.board import log_concepts
from trainer.engine.event_file import WholeSummaryWriter
from trainer.evaluation.outputs import Outputs
from trainer.plumbing.files import as_text
from trainer.recipes.loading import load_config


@pytest.mark.parametrize("name", ["GraphNet", "StepsAhead", "ProfileNet"])
def test_a_users_method_that_is_named_like_a_free_setting_is_still_one_experiment(task, tmp_path, monkeypatch, name):
    (tmp_path / f"own_{name}.py").write_text(
        "from trainer.config import Section\nfrom trainer.methods.baselines.source_target import SourceTarget\n"
        f"class Settings(Section):\n    weight: float = 1\nclass {name}(SourceTarget):\n    Settings = Settings\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    words = ["train", *flags(task, tmp_path / "run", {"method": f"own_{name}:{name}", "steps": 1})]
    assert main(words) == 0
    assert main([*words, f"--{trainer.config.section_name(f':{name}')}.weight=2"]) == 2


@pytest.mark.parametrize("name", ["step-10", "step-00000003", "step-00000099", "step-٩", "best"])
def test_a_copied_checkpoint_is_neither_resumed_nor_removed(copy, name):
    kept = shutil.copytree(copy / "checkpoints/step-00000002", copy / "checkpoints" / name)
    before = sorted(contents(kept).values())
    assert trainer.load(kept).description.step == 2
    for steps in (3, 4):
        assert main(["train", f"--config={copy / 'config.yaml'}", f"--steps={steps}", "--keep_checkpoints=1"]) == 0
        assert metrics_of(copy)["resumed_from_step"] == steps - 1
    (kept,) = (path for path in (copy / "checkpoints").iterdir() if path.name.endswith(name))
    assert sorted(contents(kept).values()) == before


def test_other_weights_in_the_backbones_folder_are_another_experiment(task, dinov2, tmp_path, capsys):
    folder = shutil.copytree(dinov2, tmp_path / "backbone")
    words = ["train", *flags(task, tmp_path / "run", {"backbone": folder, "steps": 1})]
    assert main(words) == 0
    weights = load_file(folder / "model.safetensors")
    save_file({name: value + 1 for name, value in weights.items()}, folder / "model.safetensors")
    assert main(words) == 2 and "the weights that backbone names" in capsys.readouterr().err


@pytest.mark.parametrize(
    "recipe", ["concept_uda/waterbirds_200", "concept_uda/mnist_usps", "rce/photo_sketch", "rce/photo_sketch_cpu"]
)
def test_recipes_start_from_the_papers_weights(recipe):
    assert load_config(["--config", recipe]).backbone.endswith(".tv_in1k")


def test_a_few_outliers_do_not_multiply_a_histograms_bins(task, tmp_path):
    images = open_images(str(task / "test"))
    values = np.append(np.linspace(0, 1e-12, len(images) - 1), 1e6).astype(np.float32)[:, None]
    with WholeSummaryWriter(tmp_path, 0) as writer:
        log_concepts(writer, 1, {"source": (images, Outputs(np.ones((len(images), 4)), values))}, ["far"])
    (event,) = EventAccumulator(str(tmp_path)).Reload().Histograms("concepts_source/far")
    assert len(event.histogram_value.bucket) <= 31 and sum(event.histogram_value.bucket) == len(images)


def test_a_class_that_is_a_number_is_written_as_it_is():
    assert list(map(as_text, ["-1", "+2.5", "NA", "-1+1", "=1"])) == ["-1", "+2.5", "NA", "'-1+1", "'=1"]


def test_classes_named_like_blanks_and_a_concept_named_by_an_emoji_are_kept(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(task, tmp_path / "task"))
    for old, new in (("zero", "NA"), ("one", "-1")):
        Path("source", old).rename(Path("source", new))
    table = CONCEPTS.replace("zero", "NA").replace("one", "-1").replace("round", "🙂")
    Path("concepts.csv").write_text(table, encoding="utf-8")
    run(Path(), "run", {"method": "cem", "data.target": "null", "data.test": "null", "steps": 1})
    assert main(["suggest", "run", "target:unlabelled", "--count=4", "--out=pick.csv"]) == 0
    header, *rows = csv.reader(Path("pick.csv").read_text(encoding="utf-8-sig").splitlines())
    with Path("pick.csv").open("w") as sheet:
        csv.writer(sheet).writerows([header, *([row[0], ("NA", "-1")[k % 2], *row[2:]] for k, row in enumerate(rows))])
    assert main(["suggest", "run", "target:unlabelled", "--out=pick.csv"]) == 2
    model = trainer.load("run")
    scores = model.evaluate("pick.csv")
    assert scores["n"] == 4 and set(scores["class_accuracy"]) == {"NA", "-1"}
    assert model.intervene(rows[0][0], {"🙂": "yes"}).concepts["🙂"] == 1
