"""A smoke test of every dependency at its lower bound. `make bounds-check` makes the environment."""

import csv
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from packaging.requirements import Requirement
from packaging.version import Version
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from tests.support import REPOSITORY, assert_same_state, environment, flags, launcher, metrics_of, run
from trainer.commands.cli import main

pytestmark = pytest.mark.bounds
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="DALI is for Linux")
LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
VISION = LAYERS | {"image_size": 32, "patch_size": 8}
# CLIP and SigLIP are published with their text halves.
FAMILIES = {"dinov2": VISION} | {name: {"vision_config": VISION, "text_config": LAYERS} for name in ("clip", "siglip")}


def test_exactly_the_lower_bounds_are_installed():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = ["deepspeed", "onnx", "dicom", "heic", "parquet", "excel", "pandas", "mlflow", "wandb"]
    extras += ["dali"] * (sys.platform == "linux")
    lines = project["dependencies"] + [line for name in extras for line in project["optional-dependencies"][name]]
    bounds = {need.name: Version(next(iter(need.specifier)).version) for need in map(Requirement, lines)}
    assert {name: Version(Version(version(name)).public) for name in bounds} == bounds


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert main(["train", "--steps=20", f"--run_dir={folder}"]) == 0
    return folder


def test_the_demo_resumes_and_reports(demo, tmp_path):
    assert main(["train", "--steps=22", f"--run_dir={demo}"]) == 0
    assert metrics_of(demo)["resumed_from_step"] == 20
    assert main(["report", str(demo), f"--out={tmp_path}/report.html"]) == 0


def test_help_recipes_and_tables(demo, capsys):
    assert main(["train", "--help"]) == main(["recipes"]) == main(["compare", str(demo), str(demo)]) == 0
    text = capsys.readouterr().out
    assert "Peak learning rate" in text and "left-right flip" in text and "target.accuracy" in text


def test_tensorboard_reads_the_curves_and_pictures(demo):
    tags = EventAccumulator(str(demo / "tensorboard")).Reload().Tags()
    assert "loss/total" in tags["scalars"] and tags["images"]
    command = [Path(sys.executable).with_name("tensorboard"), "--inspect", f"--logdir={demo}"]
    assert "loss/total" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_exports(run_dir, size):
    import onnxruntime

    assert main(["export", str(run_dir), f"--out={run_dir}/model.onnx"]) == 0
    images = torch.rand(3, 3, size, size)
    found = onnxruntime.InferenceSession(run_dir / "model.onnx").run(None, {"images": images.numpy()})[0]
    np.testing.assert_allclose(found, trainer.load(run_dir, "cpu").model(images).logits.softmax(1), atol=1e-4)


def test_the_demo_exports(demo):
    assert_exports(demo, 32)


def test_an_avif_image_is_read(demo, tmp_path):
    Image.linear_gradient("L").save(tmp_path / "image.avif")
    assert main(["predict", str(demo), str(tmp_path / "image.avif"), f"--out={tmp_path}/out.csv"]) == 0
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert 0 < float(row["confidence"]) <= 1


def test_answers_come_as_a_data_frame(demo, task):
    files = sorted(task.glob("test/*/*.png"))
    model = trainer.load(demo, "cpu")
    assert model.frame(files)["label"].tolist() == [answer.label for answer in model.predict(files)]


@pytest.mark.parametrize("family", FAMILIES)
def test_adapt_runs_on_a_foundation_backbone_and_its_model_opens(task, siglip, tmp_path, family):
    net = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **FAMILIES[family])).eval()
    net.save_pretrained(tmp_path / family)
    transformers.ViTImageProcessor().save_pretrained(tmp_path / family)
    settings = [f"--backbone={tmp_path / family}", f"--run_dir={tmp_path}/run", "--data.image_size=32", "--steps=5"]
    settings += [f"--text_model={siglip}", "--adapt.class_names=always"]
    assert main(["adapt", str(task / "source"), str(task / "target"), f"--data.test={task}/test", *settings]) == 0
    assert main(["evaluate", f"{tmp_path}/run", str(task / "test")]) == 0
    tuned = {"method": "unified", "init": tmp_path / "run", "backbone": "auto", "data.image_size": 32, "steps": 1}
    assert run(task, tmp_path / "tuned", tuned | {"network.activation_checkpointing": True})["steps"] == 1
    if family == "dinov2":
        assert_exports(tmp_path / "run", 32)


def test_a_timm_backbone_trains_from_cpu_workers(task, tmp_path):
    settings = {"backbone": "resnet18", "network.pretrained": False, "steps": 2, "loader": "workers", "workers": 1}
    assert run(task, tmp_path, settings)["loader"] == "workers"


@on_linux
def test_dali_loads(task, tmp_path):
    assert run(task, tmp_path, {"loader": "dali"})["loader"] == "dali"


@pytest.mark.parametrize("engine", ["cpu", "zero3"])
def test_two_ranks_equal_one_process(task, tmp_path, engine):
    settings = {"network.batch_norm": "frozen", "optim.name": "sgd", "steps": 2}
    command = [*launcher(engine, 2), "-m", "trainer.main", *flags(task, tmp_path / "two", settings)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    run(task, tmp_path / "one", settings)
    assert_same_state(tmp_path / "two", tmp_path / "one", 1e-5)
