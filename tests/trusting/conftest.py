import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

from tests.support import CLASSES, run


@pytest.fixture(scope="session")
def new_images(tmp_path_factory):
    """Two batches like the small task's target, which no run has seen, in class folders."""
    root, digits = tmp_path_factory.mktemp("new"), load_digits()
    rows = np.random.default_rng(0).permutation(np.flatnonzero(digits.target < len(CLASSES))[200:])
    for place, row in enumerate(rows[:400]):
        file = root / ("first" if place < 200 else "later") / CLASSES[digits.target[row]] / f"{row}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        pixels = digits.images[row][..., None] * 15 * np.array([1, 0.6, 0.6]) + 12
        Image.fromarray(pixels.astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR).save(file)
    return root


@pytest.fixture(scope="session")
def trained(task, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    settings = {"method": "source_target", "steps": 60, "batch_size": 16, "optim.lr": 0.003, "select": "last"}
    run(task, folder, settings | {"data.shots": 1, "data.validation_shots": 0, "data.test": "null"})
    return folder


@pytest.fixture
def run_dir(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")
