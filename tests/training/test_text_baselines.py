"""Classes and concepts from text, against transformers' own SigLIP."""

import shutil

import numpy as np
import pytest
import torch

import trainer
from data_shards import eval_pixels, open_images
from tests.small_baselines import BASELINES
from tests.support import run, spec
from trainer.errors import InputError
from trainer.models.backbones import build_backbone
from trainer.models.clip import ZeroShotHead, concept_vectors, spoken_concept
from trainer.objectives.post_hoc import middles_and_margins

AS_GIVEN = {"data.image_size": 32, "network.mean": 0, "network.std": 1, "precision": "fp32"}


@torch.no_grad()
def published(folder, texts, pixels):
    from transformers import AutoTokenizer, SiglipModel

    tokens = AutoTokenizer.from_pretrained(folder)(texts, padding="max_length", max_length=64, return_tensors="pt")
    return SiglipModel.from_pretrained(folder)(input_ids=tokens["input_ids"], pixel_values=pixels)


def test_zero_shot_gives_siglips_own_answers_without_its_folder(task, tmp_path, siglip):
    moved = shutil.copytree(siglip, tmp_path / "siglip")
    settings = {"method": "zero_shot", "backbone": moved, "steps": 1, "zero_shot.stored_features": True}
    assert run(task, tmp_path / "run", settings | AS_GIVEN | {"data.target": "null"})["features"]["images"]
    shutil.rmtree(moved)
    model, pixels = trainer.load(tmp_path / "run"), torch.rand(3, 3, 32, 32)
    expected = published(siglip, [f"an image of {name}" for name in model.class_names], pixels).logits_per_image
    assert expected.std(1).min() > 1e-2
    torch.testing.assert_close(model.model(pixels).logits.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["pcbm", "conda"])
def test_text_concepts_are_the_names_embeddings_and_can_be_set(task, tmp_path, siglip, name):
    moved = shutil.copytree(siglip, tmp_path / "siglip")
    settings = {f"{name}.concept_prompt": "a {} thing", f"{name}.stored_features": True, "backbone": moved, "steps": 4}
    run(task, tmp_path / "run", BASELINES[name] | settings | AS_GIVEN | {"optim.lr": 1e-6})
    shutil.rmtree(moved)
    model, source = trainer.load(tmp_path / "run"), open_images(str(task / "source"))
    pixels = eval_pixels([source.image(row) for row in range(len(source))], model.view)
    expected = published(siglip, [f"a {concept} thing" for concept in model.concept_names[:3]], pixels)
    scores = expected.vision_model_output.pooler_output @ expected.text_embeds.T
    code = model.model.encode(pixels)
    torch.testing.assert_close(code[:, :3], scores, atol=1e-3, rtol=1e-3)

    own = model.model.decide(code)
    assert (own.concepts[:, :3].amin(0) < 0.2).all() and (own.concepts[:, :3].amax(0) > 0.8).all()
    inside = (own.concepts - 0.5).abs() < 0.45
    torch.testing.assert_close(model.model.decide(code, own.concepts, inside).features, code)
    low, high = (model.model.decide(code, torch.full_like(code, value), code.isfinite()) for value in (0, 1))
    assert ((low.features - code).mean(0)[:3] < 0).all() and ((high.features - code).mean(0)[:3] > 0).all()
    assert not torch.allclose(low.logits, high.logits)


def test_a_file_of_phrases_is_a_bank_without_any_table(task, tmp_path, siglip):
    (words := tmp_path / "words.txt").write_text("is round\nhas a curl\n")
    settings = {"method": "pcbm", "pcbm.concept_prompt": "{}", "backbone": siglip, "text_model": siglip, "steps": 1}
    run(task, tmp_path / "run", settings | AS_GIVEN | {"data.concepts": "null", "data.concept_words": words})
    model, texts = trainer.load(tmp_path / "run"), ["is round", "has a curl"]
    assert list(model.concept_names) == texts
    torch.testing.assert_close(
        model.model.planes.weight, published(siglip, texts, torch.rand(1, 3, 32, 32)).text_embeds
    )


def test_a_rare_concept_is_mostly_absent_and_one_without_labels_is_centred():
    scores = torch.tensor([[1.0] * 9 + [5.0], list(range(10))]).T
    middles, margins = middles_and_margins(scores, torch.tensor([[0] * 9 + [1], [-1] * 10]).T)
    assert middles.tolist() == [3, 4.5] and margins.tolist() == pytest.approx([2, np.std(range(10))])


@pytest.mark.parametrize(
    ("name", "spoken"),
    [
        ("has_wing_color::brown", "brown wing"),
        ("has_wing_shape::rounded-wings", "rounded-wings"),
        ("has_primary_color::buff", "buff color"),
        ("has_size::small_(5_-_9_in)", "small size"),
        ("has_bill_length::shorter_than_head", "bill length shorter than head"),
        ("coat::long", "long coat"),
        ("has wheels (two)", "has wheels (two)"),
    ],
)
def test_concepts_are_spoken(name, spoken):
    assert spoken_concept(name) == spoken


def test_features_that_texts_cannot_be_compared_with_are_refused(siglip):
    with pytest.raises(InputError, match="CLIP or SigLIP"):
        concept_vectors(build_backbone(spec()), spec(), "{}")
    unpooled = spec(size=32, backbone=str(siglip), pooling="hidden_state")
    with pytest.raises(InputError, match=r"network\.pooling"):
        ZeroShotHead(build_backbone(unpooled))
