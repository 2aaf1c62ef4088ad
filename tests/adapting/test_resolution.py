"""Labelling at the resolution that both domains have."""

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from data_shards import ImageSet, View, open_images
from tests.support import NO_NAMES, run
from trainer.adaptation import target_labels
from trainer.adaptation.resolution import Resolution


def patches(folder, side, count=12):
    """Smooth colours under a fine grain, which is lost in shrinking."""
    random = np.random.default_rng(side)
    for label in range(2):
        (folder / str(label)).mkdir(parents=True)
        for number in range(count):
            colours = Image.fromarray(random.integers(40, 120, (4, 4, 3), np.uint8) + np.uint8(80 * label))
            grain = random.integers(-40, 40, (side, side, 3))
            pixels = np.asarray(colours.resize((side, side), Image.Resampling.BILINEAR)) + grain
            Image.fromarray(np.uint8(pixels)).save(folder / str(label) / f"{number}.png")
    return open_images(folder)


def test_only_detail_that_the_backbone_would_see_counts(tmp_path):
    small, middling, large = (patches(tmp_path / str(side), side, 1) for side in (16, 20, 32))
    assert (
        Resolution.shared_by(small, large, View()).pixels == Resolution.shared_by(large, small, View(24)).pixels == 16
    )
    assert Resolution.shared_by(small, large, View(20)) is Resolution.shared_by(small, middling, View()) is None
    assert Resolution.shared_by(small, large, View(crop_fraction=0.5)).pixels == 8
    (tmp_path / "strips").mkdir()
    Image.new("RGB", (32, 2)).save(tmp_path / "strips/0.png")
    assert Resolution.shared_by(open_images(tmp_path / "strips"), large, View(squash=True)) is None


def test_in_a_mixed_set_only_the_finer_images_are_shrunk(tmp_path):
    images = ImageSet.joined([patches(tmp_path / str(side), side, 1) for side in (16, 32)]).subset([2, 0, 3, 1])

    def sides(some):
        return torch.tensor(some.sizes[:, :1]).float()

    features = Resolution(16, View()).features(images, sides, lambda _, pixels: lambda some: -sides(some) - pixels)
    assert features(images).flatten().tolist() == [-48, 16, -48, 16]


@pytest.mark.parametrize("finer", ["source", "target"])
def test_the_labeller_sees_shrunk_images_and_the_model_whole_ones(tmp_path, dinov2, monkeypatch, finer):
    sets = {name: patches(tmp_path / name, 32 if name == finer else 8) for name in ("source", "target")}
    seen = {}

    def label_target(labelled, space, target, features, *more):
        seen.update(source=labelled.source, target=torch.nn.functional.normalize(features(target)))
        return target_labels.label_target(labelled, space, target, features, *more)

    monkeypatch.setattr("trainer.methods._pseudo_labels.label_target", label_target)
    monkeypatch.setattr("trainer.adaptation.space._NEARLY", torch.inf)  # every source counts as far
    settings = {"method": "adapt", "backbone": dinov2, "data.image_size": 32, "precision": "fp32", "steps": 2}
    settings |= {"data.test": "null", "data.concepts": "null"} | NO_NAMES
    assert run(tmp_path, tmp_path / "run", settings)["adaptation"]["resolution"] == 8
    model, whole = trainer.load(tmp_path / "run", "cpu"), [sets[finer].image(row) for row in range(24)]
    small = [image.resize((8, 8), Image.Resampling.BILINEAR) for image in whole]
    as_small, as_whole = (torch.cdist(torch.tensor(model.embed(own)), seen[finer]).amin(1) for own in (small, whole))
    assert as_small.max() < 0.03 and as_whole.min() > 0.1
