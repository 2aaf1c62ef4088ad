"""What a stored model does not give away about the images that trained it."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

import trainer
from data_shards import open_images
from tests.support import NO_NAMES, run
from trainer.features.table import FeaturePass, FeatureTable


@pytest.fixture(scope="module")
def stored(task, dinov2, tmp_path_factory):
    """A model of fewer images than features, one of which is a class alone; their features, and those of others."""
    folder = tmp_path_factory.mktemp("discreet")
    for name, count in {"one": 1, "two": 12, "zero": 12}.items():
        (folder / "few" / name).mkdir(parents=True)
        for file in sorted((task / "source" / name).iterdir())[:count]:
            shutil.copy(file, folder / "few" / name)
    settings = {"method": "adapt", "backbone": dinov2, "data.image_size": 32, "data.source": folder / "few"}
    run(
        task, folder / "run", settings | NO_NAMES | dict.fromkeys(("data.target", "data.test", "data.concepts"), "null")
    )
    predictor, own, every = (
        trainer.load(folder / "run", "cpu"),
        open_images(folder / "few"),
        open_images(task / "source"),
    )
    others = every.subset([name.startswith(("two", "zero")) for name in map(every.name, range(len(every)))])
    others = others.subset([key not in own.content_ids for key in others.content_ids])
    table = FeatureTable(predictor.model.first_backbone(), predictor.view, [own, others], FeaturePass(predictor.device))
    files = {name: load_file(folder / f"run/model/{name}.safetensors") for name in ("model", "source", "familiar")}
    width = predictor.model.first_backbone().width
    return files, *(F.normalize(table.of(images)[:, :width], dim=1).double() for images in (own, others))


def test_no_stored_row_is_an_images_features(stored):
    files, own, _ = stored
    nearest_images = torch.pdist(own).min()
    for rows in (files["source"]["means"], files["familiar"]["centres"]):
        assert torch.cdist(F.normalize(rows.double(), dim=1), own).min() > nearest_images / 3


def test_no_matrix_is_flat_exactly_where_the_images_are_absent(stored):
    """The attack: differences of training images have no part in the directions in which a covariance is least."""
    files, own, others = stored
    matrix = files["model"]["backbone.whitening.matrix"].double()
    rest = own.shape[1] - len(own)
    for covariance in (files["source"]["covariance"].double(), (matrix @ matrix.T).inverse()):
        scale = covariance.diagonal().rsqrt()
        quiet = scale[:, None] * torch.linalg.eigh(covariance * scale * scale[:, None]).eigenvectors[:, :rest]
        means = files["source"]["means"].double()
        inside, outside = (torch.cdist(rows @ quiet, means @ quiet).amin(1) for rows in (own, others))
        assert inside.min() > outside.median() / 4
        assert roc_auc_score([0] * len(inside) + [1] * len(outside), torch.cat([inside, outside])) < 0.9
