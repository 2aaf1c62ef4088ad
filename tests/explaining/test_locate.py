"""Maps of concepts whose places are known, and the picture that shows them."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from data_shards import View, eval_pixels
from tests.support import AWKWARD_CONCEPT, spec
from trainer.commands.cli import main
from trainer.explain.concept_maps import Trace
from trainer.explain.lettering import wrapped
from trainer.explain.overlay import overlay
from trainer.models.bottlenecks import ConceptBottleneck
from trainer.models.relevance import SennModel


def scene(size, *squares):
    """Grey, with squares given as (colour channel, top, left) in quarters of the side."""
    pixels, quarter = torch.full((1, 3, size, size), 0.5), size // 4
    for channel, top, left in squares:
        square = pixels[0, :, top * quarter : (top + 1) * quarter, left * quarter : (left + 1) * quarter]
        square[:] = torch.eye(3)[channel, :, None, None]
    return pixels


def quadrant_of_peak(concept_map):
    return tuple(
        int(2 * place // len(concept_map)) for place in np.unravel_index(concept_map.argmax(), concept_map.shape)
    )


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("small", 64), ("test_resnet", 160), ("test_convnext", 160), ("test_vit", 64), ("dinov2", 64)],
)
def test_each_concept_is_found_at_its_own_square_even_when_saturated(request, backbone, size):
    name = str(request.getfixturevalue("dinov2")) if backbone == "dinov2" else backbone
    torch.manual_seed(0)
    model = ConceptBottleneck(spec(concepts=2, size=size, backbone=name, pretrained=False)).eval().requires_grad_(False)
    if backbone == "test_vit":  # untrained blocks would each read the squares in a way of their own
        model.backbone.net.blocks = model.backbone.net.blocks[:1]
    red, blue = (0, 0, 3), (2, 3, 1)
    grey, *alone = model.backbone(torch.cat([scene(size), scene(size, red), scene(size, blue)]))
    # Each concept's logit rises by 100 with its own square, and not at all with the other.
    model.score.weight.copy_(100 * torch.linalg.pinv(torch.stack(alone) - grey).T)
    model.score.bias.zero_()
    model.score.bias.copy_((50 - model.encode(scene(size, red, blue))[0]).clamp(min=0))
    assert model(scene(size, red, blue)).concepts.tolist() == [[1, 1]]
    with torch.inference_mode():
        trace = Trace.of(model, scene(size, red, blue))
        maps = np.stack([trace.map_of(0), trace.map_of(1)])
    assert maps.shape == (2, size, size) and maps.min() == 0 and maps.max() == 1
    assert [quadrant_of_peak(concept_map) for concept_map in maps] == [(0, 1), (1, 0)]


def test_a_convolutional_networks_map_is_the_class_activation_map_of_its_concept_network():
    torch.manual_seed(0)
    model, pixels = SennModel(spec(size=32), concepts=3).eval(), torch.rand(1, 3, 32, 32)
    backbone, scorer = model.concept_network
    with torch.no_grad():
        cam = torch.einsum("c,cyx->yx", scorer.weight[1], backbone.feature_map(pixels)[0])
    cam = torch.nn.functional.interpolate((cam - cam.mean())[None, None], 32, mode="bilinear")[0, 0].relu()
    np.testing.assert_allclose(Trace.of(model, pixels).map_of(1), cam / cam.max(), atol=1e-3)


@pytest.mark.parametrize("view", [View(32, squash=True), View(32, crop_fraction=0.75)])
def test_the_overlay_marks_the_place_that_the_model_saw(view):
    pixels = np.zeros((100, 240, 3), np.uint8)
    pixels[20:45, 125:150] = 255
    seen = eval_pixels([Image.fromarray(pixels)], view)[0, 0].numpy()
    drawn = np.asarray(overlay(Image.new("RGB", (240, 100), "white"), view, seen, 240))
    rows, columns = np.nonzero(drawn[..., 0] == 255)  # the rest is dimmed
    assert (rows.mean(), columns.mean()) == pytest.approx((32, 137), abs=2)


@pytest.mark.parametrize("method", ["concept_uda", "rce", "unified"])
def test_the_deciding_concepts_are_present_and_drawn(runs, image, tmp_path, method):
    predictor = trainer.load(runs / method, "cpu")
    maps, explanation = predictor.locate(image, tmp_path / "where.png"), predictor.explain(image)
    assert next(iter(maps)) == explanation.most_relevant and all(found.max() == 1 for found in maps.values())
    assert method != "concept_uda" or list(maps) == ["straight"]  # the only concept that a one has
    with Image.open(tmp_path / "where.png") as picture:
        assert picture.text["Description"].startswith(explanation.label)
        assert (np.asarray(picture)[..., :3] == (255, 214, 10)).all(2).any()


def test_a_name_is_drawn_as_text_and_mistakes_are_named(runs, image, tmp_path, capsys):
    def locate(run, file, out, *more):
        return main(["locate", str(runs / run), str(file), f"--out={out}", *more]), capsys.readouterr().err

    copy, out = shutil.copyfile(image, tmp_path / "image.png"), tmp_path / "out.png"
    (tmp_path / "cut.png").write_bytes(b"\x89PNG\r\n")
    (tmp_path / "link.png").symlink_to(copy)
    for arguments, message in [
        (("source_target", copy, out), "does not decide through concepts"),
        (("concept_uda", copy, out, "--concept=curls"), "no concept 'curls'"),
        (("concept_uda", tmp_path / "cut.png", out), "cut.png"),
        (("concept_uda", copy, tmp_path / "link.png"), "the image itself"),
        (("concept_uda", copy, tmp_path), "is a folder"),
        (("concept_uda", copy, tmp_path / "out.jpg"), "Name a .png file"),
    ]:
        status, said = locate(*arguments)
        assert status == 2 and message in said
    assert not out.exists() and copy.read_bytes() == image.read_bytes()
    assert locate("concept_uda", copy, out, f"--concept={AWKWARD_CONCEPT}")[0] == 0  # as mathtext, it would not parse
    with Image.open(out) as picture:
        assert f"{AWKWARD_CONCEPT}: Absent" in picture.text["Description"]


def test_long_and_wide_names_are_wrapped():
    assert wrapped("has a\nsharp edge or point", 11, 3) == ["has a sharp", "edge or", "point"]
    assert wrapped("輪" * 20, 10, 2) == ["輪" * 5, "輪" * 5 + "…"]
