import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import SafetensorError

import trainer
from data_shards import ImageSet, View, eval_pixels, open_images
from tests.support import NO_NAMES, assert_same_state, run, spec
from trainer.errors import InputError
from trainer.features import computing, store
from trainer.features import table as table_module
from trainer.features.store import FeatureStore
from trainer.features.table import FeaturePass, FeatureTable
from trainer.models.backbones import build_backbone

VIEW = View(16)


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("CONCEPTSHIFT_DATA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(computing, "_BATCHES_IN_A_CHUNK", 2)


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
    assert torch.equal(table(backbone(), images, precision="auto").of(images), exact.of(images))


def test_an_interrupted_pass_goes_on_from_its_last_chunk(images):
    broken, calls = backbone(), iter(range(5))
    broken.net[0].register_forward_hook(lambda *_: None if next(calls, None) is not None else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        table(broken, images)
    resumed, folder = table(backbone(), images), FeatureStore(backbone(), VIEW).folder
    assert resumed.computed == len(images) - 4 * computing.BATCH["cpu"]
    shutil.rmtree(folder)
    assert torch.equal(table(backbone(), images).of(images), resumed.of(images))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:-1] + bytes([b[-1] ^ 1])])
def test_a_damaged_chunk_is_named_and_computed_again(images, damage, caplog):
    whole = table(backbone(), images)
    file = next(FeatureStore(backbone(), VIEW).folder.iterdir())
    file.write_bytes(damage(file.read_bytes()))
    mended = table(backbone(), images)
    assert mended.computed == 16 and file.name in caplog.text
    np.testing.assert_allclose(mended.of(images), whole.of(images), atol=1e-6)


@pytest.mark.parametrize("error", [MemoryError, OSError, SafetensorError])
def test_a_failure_to_read_costs_no_chunk(images, monkeypatch, error):
    table(backbone(), images)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(store, "safe_open", Mock(side_effect=error("the machine's fault")))
        table(backbone(), images)
    assert table(backbone(), images).computed == 0


def test_a_table_on_the_disk_gives_the_rows_of_one_in_memory(images, monkeypatch):
    some = images.subset([40, 2, 2, 17, 0])
    held = table(backbone(), images)
    monkeypatch.setattr(table_module, "LARGEST_HELD", 0)
    on_disk = table(backbone(), images)
    assert torch.equal(on_disk.of(some), held.of(some))
    assert torch.equal(torch.cat([batch.views["eval"] for batch in on_disk.batches(some, 2)]), held.of(some))


def test_two_backbones_share_one_decoding(images, monkeypatch):
    decoded, decode, other = [], ImageSet.image, (backbone(seed=1), View(20))
    monkeypatch.setattr(ImageSet, "image", lambda *given, **named: decoded.append(1) or decode(*given, **named))
    FeatureTable(backbone(), VIEW, [images], FeaturePass(torch.device("cpu"), "fp32", workers=0, companion=other))
    second = table(other[0], images, view=other[1])
    assert (len(decoded), second.computed) == (len(images), 0)
    expected = other[0].eval()(eval_pixels([images.image(row) for row in range(len(images))], other[1]))
    torch.testing.assert_close(second.of(images), expected)


def table_on_a_rank(rank, folder, images):
    os.environ |= {"CONCEPTSHIFT_DATA_CACHE": str(folder / f"disk {rank}"), "LOCAL_RANK": "0"}
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    if rank == 0:
        table(backbone(), images.subset(range(9)))
    shared = FeatureTable(backbone(), VIEW, [images], FeaturePass(torch.device("cpu"), "fp32", across_ranks=True))
    assert shared.computed == len(images) - 9
    torch.save(shared.of(images), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_ranks_without_a_common_disk_all_get_every_row(images, tmp_path):
    torch.multiprocessing.spawn(table_on_a_rank, (tmp_path, images), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, table(backbone(), images).of(images))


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
    pooled_only = {"precision": "fp32", "backbone": dinov2, "network.inner_features": False}
    run(task, tmp_path / "adapt", {"method": "adapt"} | pooled_only | NO_NAMES)
    stored = run(task, tmp_path / "stored", settings | {f"{method}.stored_features": True})
    assert stored["features"]["computed"] == 0
    expected = run(task, tmp_path / "pixels", settings)["target"]
    assert stored["target"]["class_accuracy"] == expected["class_accuracy"]
    assert stored["target"]["concept_accuracy"] == pytest.approx(expected["concept_accuracy"])
