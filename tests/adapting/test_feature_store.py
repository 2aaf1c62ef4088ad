import shutil

import numpy as np
import pytest
import torch

import trainer
from data_shards import View, eval_pixels, open_images
from tests.support import NO_NAMES, assert_same_state, run, spec
from trainer.errors import InputError
from trainer.features import table as table_module
from trainer.features.store import FeatureStore
from trainer.features.table import FeaturePass, FeatureTable
from trainer.models.backbones import build_backbone

VIEW = View(16)


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(table_module, "_BATCHES_IN_A_CHUNK", 2)


@pytest.fixture
def images(task):
    return open_images(task / "source")


def backbone(seed=0, **network):
    torch.manual_seed(seed)
    return build_backbone(spec(**network))


def table(net, *sets, view=VIEW, precision="fp32", loader="workers", device="cpu"):
    return FeatureTable(net.to(device), view, sets, FeaturePass(torch.device(device), precision, loader, workers=0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("loader", ["workers", "dali"])
def test_features_are_the_backbones_and_are_computed_once(images, loader, device):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    first = table(backbone(), images, images.subset([3, 1]), loader=loader, device=device)
    again = table(backbone(), images.subset([5, 2]), device=device)
    assert (first.computed, again.computed) == (len(images), 0)
    expected = backbone().eval()(eval_pixels([images.image(row) for row in range(len(images))], VIEW))
    assert (first.of(images).cpu() - expected).norm() < (1e-5 if device == "cpu" else 2e-3) * expected.norm()
    assert torch.equal(again.of(images.subset([2, 5])), first.of(images)[[2, 5]])


def test_the_key_is_the_content_the_weights_and_the_view(task, images, tmp_path):
    table(backbone(), images)
    moved = shutil.copytree(task / "source" / "one", tmp_path / "moved")
    shutil.copy(next(task.glob("target/*/*.png")), next(moved.iterdir()))
    assert table(backbone(), open_images(moved)).computed == 1
    assert table(backbone(whitening=True), images).computed == 0
    assert table(backbone(), images, view=View(16, crop_fraction=0.9)).computed == len(images)
    for other in (backbone(seed=1), backbone(std=0.3), backbone(instance_norm=True)):
        assert table(other, images).computed == len(images)


def test_float32_is_not_served_from_half_precision(images):
    table(backbone(), images, precision="bf16")
    assert table(backbone(), images, precision="auto").computed == 0
    exact = table(backbone(), images)
    assert exact.computed == len(images)
    assert torch.equal(table(backbone(), images, precision="auto").values, exact.values)


def test_an_interrupted_pass_goes_on_from_its_last_chunk(images):
    broken, calls = backbone(), iter(range(5))
    broken.net[0].register_forward_hook(lambda *_: None if next(calls, None) is not None else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        table(broken, images)
    resumed, folder = table(backbone(), images), FeatureStore(backbone(), VIEW).folder
    assert resumed.computed == len(images) - 4 * table_module.BATCH["cpu"]
    shutil.rmtree(folder)
    assert torch.equal(table(backbone(), images).values, resumed.values)


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_chunk_is_named_and_computed_again(images, damage, caplog):
    whole = table(backbone(), images)
    file = next(FeatureStore(backbone(), VIEW).folder.iterdir())
    file.write_bytes(damage(file.read_bytes()))
    mended = table(backbone(), images)
    assert mended.computed == 16 and file.name in caplog.text
    np.testing.assert_allclose(mended.values, whole.values, atol=1e-6)


@pytest.mark.parametrize("method", ["concept_uda", "srdc", "utep"])
def test_a_method_learns_the_same_from_stored_features_as_from_a_frozen_backbone(task, dinov2, tmp_path, method):
    settings = {"method": method, "precision": "fp32", "backbone": dinov2, "optim.name": "sgd", "srdc.epochs": 2}
    settings |= {f"views.train.{step}": 0 for step in ("rotate", "translate", "zoom")}
    assert run(task, tmp_path / "stored", settings | {"network.stored_features": True})["features"]["images"]
    layers = len(trainer.load(tmp_path / "stored").model.backbone.layers())
    run(task, tmp_path / "pixels", settings | {"network.frozen_layers": layers})
    assert_same_state(tmp_path / "stored", tmp_path / "pixels", 1e-4)


@pytest.mark.parametrize("method", ["rce", "unified", "mcd", "senn", "disenn", "botcl", "unsupervised_cbm"])
def test_a_method_that_needs_pixels_refuses_stored_features(task, tmp_path, method):
    with pytest.raises(InputError, match=f"network.stored_features: {method} cannot do without the images, since it"):
        run(task, tmp_path, {"method": method, "network.stored_features": True})


@pytest.mark.parametrize("method", ["pcbm", "conda"])
def test_post_hoc_bottlenecks_share_the_store_and_learn_the_same(task, dinov2, tmp_path, method):
    settings = {"method": method, f"{method}.examples": 8, "steps": 12, "precision": "fp32", "backbone": dinov2}
    settings |= {"views.eval.squash": True} | {f"views.train.{step}": 0 for step in ("rotate", "translate", "zoom")}
    run(task, tmp_path / "adapt", {"method": "adapt", "precision": "fp32", "backbone": dinov2} | NO_NAMES)
    stored = run(task, tmp_path / "stored", settings | {f"{method}.stored_features": True})
    assert stored["features"]["computed"] == 0
    expected = run(task, tmp_path / "pixels", settings)["target"]
    assert stored["target"]["class_accuracy"] == expected["class_accuracy"]
    assert stored["target"]["concept_accuracy"] == pytest.approx(expected["concept_accuracy"])
