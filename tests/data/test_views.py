from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as reference

from data_shards import View, eval_pixels
from data_shards.loaders.crop import crop, crop_small, pixels_of
from data_shards.loaders.render import render
from data_shards.loaders.view_plan import plan_view
from data_shards.randomness import Draws

CPU = torch.device("cpu")
DRAWS = Draws((0,), np.arange(8))
EVERYTHING = View(
    flip=0.5, rotate=20, jitter=0.6, brightness=0.8, contrast=0.8, saturation=0.8, hue=0.2, greyscale=0.2, blur=0.5
)
EVERYTHING = replace(EVERYTHING, convolve=0.4, noise=0.3, erase=0.5)


def planned(view, count=8, size=(32, 32)):
    return plan_view(view, np.tile(size, (count, 1)), Draws((0,), np.arange(count)))


@pytest.fixture(params=[32, 31], ids=["even", "odd"])
def crops(request, picture):
    return torch.stack([pixels_of(picture(i, (request.param,) * 2)) for i in range(8)])


def before_and_after(crops, **settings):
    plan = planned(View(crops.shape[1], **settings))
    return crops.permute(0, 3, 1, 2) / 255, render(crops, plan, CPU), plan


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 0},
        {"crop_fraction": 1.5},
        {"flip": 2},
        {"flip": float("nan")},
        {"hue": 0.6},
        {"scale": (0.9, 0.1)},
        {"blur_sigma": (0, 1)},
        {"jitter": 0.8},
    ],
)
def test_a_bad_view_is_refused_by_field(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        View(**settings)


@pytest.mark.parametrize(
    ("view", "steps"),
    [
        (View(56, crop_fraction=0.875), [v2.Resize(64), v2.CenterCrop(56)]),
        (View(48, squash=True), [v2.Resize((48, 48))]),
        (View(200), [v2.CenterCrop(128), v2.Resize(200)]),
    ],
)
def test_the_evaluation_view_equals_torchvisions(picture, view, steps):
    image = picture(0, (192, 128))
    expected = reference.pil_to_tensor(v2.Compose(steps)(image)) / 255
    torch.testing.assert_close(eval_pixels([image], view)[0], expected, atol=3 / 255, rtol=0)


@given(size=st.integers(1, 40), seed=st.integers(0, 99))
def test_both_ways_to_crop_equal_pillow_even_on_noise(size, seed):
    pixels = torch.from_numpy(np.random.default_rng(seed).integers(256, size=(4, 24, 28, 3), dtype=np.uint8))
    boxes = plan_view(View(size, scale=(0.05, 1)), np.tile((28, 24), (4, 1)), Draws((seed,), np.arange(4))).boxes
    batched = crop_small(pixels, torch.from_numpy(boxes), size)
    for i, (left, top, width, height) in enumerate(boxes.tolist()):
        image = reference.to_pil_image(pixels[i].permute(2, 0, 1))
        expected = np.asarray(reference.resized_crop(image, top, left, height, width, [size, size])).astype(int)
        assert np.abs(batched[i].numpy() - expected).max() <= 1
        assert np.abs(crop(pixels[i : i + 1], boxes[i], size)[0].numpy() - expected).max() <= 2


@given(width=st.integers(1, 3000), height=st.integers(1, 3000), fraction=st.floats(0.01, 1), squash=st.booleans())
def test_every_box_lies_inside_its_image(width, height, fraction, squash):
    for view in (View(scale=(fraction, 1)), View(crop_fraction=fraction, squash=squash, random_crop=True)):
        boxes = planned(view, 50, (width, height)).boxes
        assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] >= 1).all()
        assert (boxes[:, :2] + boxes[:, 2:] <= (width, height)).all()


@pytest.mark.parametrize(("size", "scale"), [((500, 375), (0.08, 1)), ((400, 100), (0.3, 1))])
def test_random_resized_crops_are_distributed_as_torchvisions(size, scale):
    torch.manual_seed(0)
    transform, image = v2.RandomResizedCrop(8, scale), torch.empty(3, *size[::-1])
    theirs = [transform.make_params([image]) for _ in range(1000)]
    ours = planned(View(scale=scale), 1000, size).boxes
    for column, name in enumerate(["left", "top", "width", "height"]):
        assert stats.ks_2samp(ours[:, column], [box[name] for box in theirs], method="asymp").pvalue > 0.001


def test_each_step_happens_as_often_as_asked():
    plan = planned(EVERYTHING, 10_000)
    shares = [plan.flip.mean(), (plan.colour.gain != 1).mean(), plan.colour.active.mean(), (plan.sigma > 0).mean()]
    shares += [drawn.any(axis=(1, 2, 3)).mean() for drawn in (plan.kernels[:, 0], plan.noise[0])]
    assert shares == pytest.approx([0.5, 0.6, 1 - 0.4 * 0.8, 0.5, 0.4, 0.3], abs=0.02)


def test_flip_and_greyscale_equal_torchvisions(crops):
    before, after, plan = before_and_after(crops, flip=0.5, greyscale=1)
    assert 0 < plan.flip.sum() < 8
    for image, result, flip in zip(before, after, plan.flip, strict=True):
        expected = reference.rgb_to_grayscale(reference.horizontal_flip(image) if flip else image, 3)
        torch.testing.assert_close(result, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_jitter_equals_torchvisions_with_each_images_own_factor(crops, name):
    before, after, _ = before_and_after(crops, jitter=1, **{name: 0.8})
    for image, result, factor in zip(before, after, DRAWS.between(name, 0.2, 1.8), strict=True):
        torch.testing.assert_close(result, getattr(reference, f"adjust_{name}")(image, factor), atol=3e-4, rtol=0)


def test_hue_turns_as_torchvisions_does_but_keeps_the_luma(crops):
    before, after, _ = before_and_after(crops // 4 + 96, jitter=1, hue=0.2)
    torch.testing.assert_close(reference.rgb_to_grayscale(after), reference.rgb_to_grayscale(before), atol=1e-4, rtol=0)
    turns = DRAWS.between("hue", -0.2, 0.2)
    expected = torch.stack([reference.adjust_hue(image, turn) for image, turn in zip(before, turns, strict=True)])
    chroma = [(pixels - pixels.mean(dim=1, keepdim=True)).flatten() for pixels in (after, expected)]
    assert torch.cosine_similarity(*chroma, dim=0) > 0.95


def test_blur_equals_torchvisions_with_each_images_own_sigma(crops):
    before, after, plan = before_and_after(crops, blur=0.6)
    assert 0 < (plan.sigma > 0).sum() < 8
    for image, result, sigma in zip(before, after, plan.sigma.tolist(), strict=True):
        expected = reference.gaussian_blur(image, 2 * int(np.ceil(3 * sigma)) + 1, sigma) if sigma else image
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


def test_warping_equals_scipys_with_border_padding(crops):
    before, after, _ = before_and_after(crops, rotate=30, shear=15, zoom=0.2, translate=0.1)
    side, centre = crops.shape[1], (crops.shape[1] - 1) / 2
    drawn = (2 * DRAWS.uniform("warp", 5) - 1) * [np.radians(30), np.radians(15), 0.2, 0.1 * side, 0.1 * side]
    for image, result, (angle, shear, zoom, *shift) in zip(before, after, drawn, strict=True):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        inverse = np.linalg.inv((1 + zoom) * turn @ [[1, -np.tan(shear)], [0, 1]])
        offset = centre - inverse @ (centre + np.array(shift))
        expected = ndimage.affine_transform(image[0].T.numpy(), inverse, offset, order=1, mode="nearest").T
        np.testing.assert_allclose(result[0], expected, atol=1e-4)


def test_a_random_convolution_equals_scipys_standardised(crops):
    before, after, plan = before_and_after(crops, convolve=0.7)
    assert 0 < plan.kernels.any(axis=(1, 2, 3, 4)).sum() < 8
    for image, result, kernels in zip(before.double().numpy(), after, plan.kernels, strict=True):
        expected = image
        if kernels.any():
            planes = [sum(ndimage.correlate(image[c], own[c], mode="nearest") for c in range(3)) for own in kernels]
            expected = np.clip([0.5 + (p - p.mean()) / np.sqrt(p.var() + 1e-4) / 4 for p in planes], 0, 1)
        np.testing.assert_allclose(result, expected, atol=1e-4)


def test_noise_is_scipys_enlargement_of_its_grids_times_the_images_spread(crops):
    before, after, plan = before_and_after(crops, noise=0.7)
    assert not torch.equal(before, after)
    for row, (image, result) in enumerate(zip(before.double().numpy(), after, strict=True)):
        field = sum(
            ndimage.zoom(grid[row], np.divide(image.shape, grid[row].shape), order=1, mode="nearest", grid_mode=True)
            for grid in plan.noise
        )
        np.testing.assert_allclose(result, (image + field * image.std((1, 2), keepdims=True)).clip(0, 1), atol=1e-4)


def test_erasing_fills_one_square_with_the_mean_colour(crops):
    before, after, plan = before_and_after(crops, erase=0.5)
    for image, result, ((left, right), (top, bottom)) in zip(before, after, plan.erased, strict=True):
        assert right - left == bottom - top <= 16 and max(right, bottom) <= crops.shape[1]
        expected = reference.erase(image, top, left, bottom - top, right - left, image.mean((1, 2), keepdim=True))
        torch.testing.assert_close(result, expected)
    assert not torch.equal(before, after)


def test_a_whole_batch_at_once_as_on_a_gpu_equals_one_image_at_a_time(crops):
    plan = planned(replace(EVERYTHING, size=crops.shape[1]))
    assert torch.equal(render(crops, plan, CPU, at_once=8), render(crops, plan, CPU, at_once=1))


def test_no_step_reads_a_value_from_the_device(crops):
    meta = torch.device("meta")  # its tensors have no values, so any branch on one raises
    plan = planned(replace(EVERYTHING, size=crops.shape[1], scale=(0.5, 1)), size=crops.shape[1:3])
    small = crop_small(crops.to(meta), torch.from_numpy(plan.boxes).to(meta), crops.shape[1])
    assert render(small, plan, meta).shape == (8, 3, *crops.shape[1:3])


def test_an_image_smaller_than_the_blur_and_an_empty_list(picture):
    assert eval_pixels([picture(0, (1, 1))], View(2, blur=1, blur_sigma=(2, 2))).std(dim=(2, 3)).max() < 1e-6
    assert eval_pixels([], View(8)).shape == (0, 3, 8, 8)
