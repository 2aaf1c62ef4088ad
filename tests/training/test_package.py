"""The built wheel, away from the checkout, with no compiler, no network and none of the extras."""

import json
import shutil
import subprocess
import sys
import zipfile

from tests.support import REPOSITORY, environment

SOURCES = ("trainer", "data_shards", "kernels", "configs", "launch")
USE = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["deepspeed", "onnx", "onnxscript", "onnxruntime", "nvidia.dali"]))
import concept_kernels, data_shards, trainer
from trainer.commands.cli import main
assert all("installed" in module.__file__ for module in (concept_kernels, data_shards, trainer))
assert main(["train", "--steps=2"]) == main(["launch-files"]) == 0
assert main(["export", "runs/demo", "--out=model.onnx"]) == 2
assert main(["adapt", "demo:source", "demo:target"]) == 2
"""


def test_the_wheel_holds_every_file_and_trains_the_demo(tmp_path):
    clone, installed = tmp_path / "clone", tmp_path / "installed"
    for name in SOURCES:
        shutil.copytree(REPOSITORY / name, clone / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    files = sum(file.is_file() for file in clone.rglob("*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, clone)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        assert sum(".dist-info/" not in name for name in wheel.namelist()) == files
        wheel.extractall(installed)

    bare = environment(PYTHONPATH=str(installed), CXX="no-such-compiler", CONCEPT_KERNELS_CACHE=str(tmp_path / "empty"))
    bare |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "no-models")}
    result = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=bare, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    metrics = json.loads((tmp_path / "runs/demo/metrics.json").read_text())
    assert (metrics["method"], metrics["kernels"]) == ("unified", "fallback")
    assert str(installed / "trainer" / "launch_files") in result.stdout
    assert 'pip install ".[onnx]"' in result.stderr
    assert "hf download facebook/dinov2-small" in result.stderr and "--backbone dinov2-small" in result.stderr
