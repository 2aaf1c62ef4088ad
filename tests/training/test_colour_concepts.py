"""Views must not make a concept's label false."""

import pytest
import torch

from data_shards import open_images
from tests.adapting.test_teacher import blobs, drawn
from trainer.adaptation.appearance import colour_concepts
from trainer.data.splits import open_splits
from trainer.distributed.launch import Launch
from trainer.engine.feed import Feed
from trainer.methods.building import build_method, resolve_auto
from trainer.recipes.loading import load_config


@pytest.mark.parametrize("name", ["c", "is red"])
def test_strong_views_keep_a_colour_concept_true(tmp_path, name):
    def tinted(label, random):
        return blobs(random, 8, 32) * 0.3 + ([0.1, 0.6, 0.1] if label else [0.6, 0.1, 0.1])

    drawn(tmp_path / "images", tinted)
    (tmp_path / "table.csv").write_text(f"class,{name}\na,1\nb,0\n")
    config = load_config(
        [f"--data.source={tmp_path / 'images'}", f"--data.concepts={tmp_path / 'table.csv'}", "--batch_size=64"]
    )
    splits = open_splits(config.data, needs_concept_labels=True)
    config = resolve_auto(config, splits.source)
    assert config.views.strong.convolve and colour_concepts(splits.source) == [name]
    batch = next(Feed(config, splits, build_method(config, splits).streams(), Launch.read(config)).batches(0))["source"]
    red, green, _ = batch.views["strong"].mean((2, 3)).T
    assert torch.equal(red > green, batch.concepts[:, 0] == 1)


def test_shapes_are_not_taken_for_colours(task):
    assert colour_concepts(open_images(task / "source", concepts=task / "concepts.csv")) == []
