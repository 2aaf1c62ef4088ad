import numpy as np
import pytest
from PIL import Image

import trainer
from tests.support import NO_NAMES


@pytest.fixture(scope="session")
def settings(dinov2):
    return {"backbone": str(dinov2), "data.image_size": 32, "steps": 30, "batch_size": 32, "method": "adapt"} | NO_NAMES


@pytest.fixture(scope="session")
def model(task, settings, tmp_path_factory):
    more = {"data.concepts": task / "concepts.csv", "run_dir": tmp_path_factory.mktemp("ecosystem") / "run"}
    return trainer.train(data={"source": task / "source", "target": task / "target"}, **settings, **more)


@pytest.fixture(scope="session")
def files(task):
    return sorted((task / "test").rglob("*.png"))


@pytest.fixture(scope="session")
def hugging_face_set(files):
    """Its classes are numbered neither by the alphabet nor as the model's are."""
    import datasets

    names = ["two", "zero", "three", "one"]
    features = datasets.Features({"photo": datasets.Image(), "kind": datasets.ClassLabel(names=names)})
    photos = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    return datasets.Dataset.from_dict({"photo": photos, "kind": [file.parent.name for file in files]}, features)


@pytest.fixture(scope="session")
def pixels(files):
    return np.stack([Image.open(file) for file in files])
