"""The package as pip installs it, away from the checkout, with no compiler, no network and none of the extras."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY, environment

SOURCES = ("trainer", "data_shards", "kernels", "configs", "launch")
EXTRAS = ["deepspeed", "onnx", "onnxscript", "onnxruntime", "nvidia.dali", "mlflow", "wandb"]
USE = f"""
import sys
sys.modules.update(dict.fromkeys({EXTRAS}))
import concept_kernels, data_shards, trainer
from trainer.commands.cli import main
assert all("installed" in module.__file__ for module in (concept_kernels, data_shards, trainer))
task, backbone = sys.argv[1:]
assert main(["demo", "--steps=2"]) == main(["launch-files"]) == 0
assert main(["export", "runs/demo", "--out=model.onnx"]) == main(["train", "--trackers=wandb"]) == 2
assert main(["adapt", "demo:source", "demo:target"]) == 2
small = ["--backbone", backbone, "--data.image_size=32", "--steps=2", "--adapt.class_names=never", "--run_dir=own"]
assert main(["adapt", task + "/source", task + "/target", *small]) == main(["save", "own", "--out=handed"]) == 0
assert "<img" in trainer.load("handed").explain(task + "/test")._repr_html_()
"""


def pip(*words, cwd):
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    result = subprocess.run([sys.executable, "-m", "pip", *words, *offline], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and ".dist-info" not in str(file))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """From a wheel, which is built in a repository of the working tree's files."""
    folder = tmp_path_factory.mktemp("package")
    clone = folder / "clone"
    for name in SOURCES:
        shutil.copytree(REPOSITORY / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    count = len(contents(clone))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, clone)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-nm", "All"]):
        subprocess.run(["git", *words], cwd=clone, check=True, capture_output=True)
    pip("wheel", "./clone", cwd=folder)
    pip("install", "--no-compile", "--target=installed", *folder.glob("*.whl"), cwd=folder)
    assert len(contents(folder / "installed")) == count + len(["bin/conceptshift"])
    return folder / "installed"


def test_a_git_url_installs_what_the_wheel_does(installed):
    url = f"git+{installed.with_name('clone').as_uri()}"
    pip("install", "--no-compile", "--target=from-git", url, cwd=installed.parent)
    assert contents(installed.with_name("from-git")) == contents(installed)


def test_the_wheel_runs_the_demo_and_adapts(installed, task, dinov2, tmp_path):
    installed = shutil.copytree(installed, tmp_path / "installed")  # running it leaves bytecode
    bare = environment(PYTHONPATH=str(installed), CXX="no-such-compiler", CONCEPT_KERNELS_CACHE=str(tmp_path / "empty"))
    bare |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-models")}
    command = [sys.executable, "-c", USE, task, dinov2]
    result = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "runs/demo/metrics.json").read_text())
    assert (metrics["method"], metrics["kernels"]) == ("unified", "fallback")
    report = tmp_path / "runs/demo/report.html"
    assert report.as_uri() in result.stdout and "data:image/" in report.read_text()
    assert str(installed / "trainer" / "launch_files") in result.stdout
    assert 'pip install ".[onnx]"' in result.stderr and 'pip install ".[wandb]"' in result.stderr
    assert "hf download facebook/dinov2-small" in result.stderr and "--backbone dinov2-small" in result.stderr
