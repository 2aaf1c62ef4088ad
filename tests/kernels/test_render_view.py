"""The view op against its plain form. tests/data/test_views.py holds each step against SciPy or torchvision."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.speed.launches import device_launches
from concept_kernels import VIEW_STEPS, nt_xent, plain_views, render_view
from concept_kernels.view_steps import NOISE_CELLS, as_table
from tests.kernels.support import NATIVE_TYPES, leaves, random

ROUNDING = {torch.float32: 0, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def problem(count, size, seed=0, chance=0.6, sigma=2.0):
    draw = np.random.default_rng(seed)
    steps = np.zeros(count, VIEW_STEPS)
    for switch in ("flips", "warps", "recolours", "restyles", "convolves", "noisy"):
        steps[switch] = draw.random(count) < chance
    for name in ("warp", "matrix", "lift", "palette", "kernels", *(f"noise_{cells}" for cells in NOISE_CELLS)):
        steps[name] = draw.uniform(-0.5, 0.5, steps[name].shape)
    steps["warp"] += np.eye(2, 3)
    steps["matrix"] += np.eye(3)
    steps["palette"] += np.eye(4, 3)
    steps["gain"] = draw.uniform(0.3, 1.7, count)
    steps["sigma"] = draw.uniform(0.1, sigma, count) * (draw.random(count) < chance)
    steps["erased"] = np.sort(draw.integers(size + 1, size=(count, 2, 2))) * (draw.random((count, 1, 1)) < chance)
    return torch.from_numpy(draw.integers(256, size=(count, size, size, 3), dtype=np.uint8)), steps


def assert_matches_plain(crops, steps, device, dtype=torch.float32):
    view = render_view(crops.to(device), steps, dtype)
    assert view.dtype == dtype and view.permute(0, 2, 3, 1).is_contiguous()
    expected = plain_views.render_view(crops, as_table(steps), torch.float32).permute(0, 3, 1, 2)
    torch.testing.assert_close(view.cpu().float(), expected, atol=3e-4 + ROUNDING[dtype], rtol=0)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(count=st.integers(0, 6), size=st.integers(1, 70), seed=st.integers(0, 99), sigma=st.sampled_from([1.0, 7.0]))
def test_matches_the_plain_form(device, count, size, seed, sigma):
    assert_matches_plain(*problem(count, size, seed, sigma=sigma), device)


@pytest.mark.parametrize("dtype", NATIVE_TYPES)
def test_every_step_at_once_in_every_type(any_device, dtype):
    assert_matches_plain(*problem(2, 37, chance=1), any_device, dtype)


@pytest.mark.parametrize(("count", "size", "sigma"), [(5, 224, 2), (300, 16, 2), (2, 9, 32)])
def test_large_images_large_batches_and_the_widest_blur(native_device, count, size, sigma):
    assert_matches_plain(*problem(count, size, chance=0.8, sigma=sigma), native_device)


def test_without_a_step_the_bytes_are_only_scaled(native_device):
    crops, steps = problem(3, 20, chance=0)
    assert torch.equal(render_view(crops.to(native_device), steps).cpu(), crops.permute(0, 3, 1, 2) / 255)


def test_an_image_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(native_device, set_threads):
    crops, steps = problem(40, 45, chance=0.8)
    whole = render_view(crops.to(native_device), steps)
    for threads in (1, 3):
        set_threads(threads)
        assert torch.equal(render_view(crops.to(native_device)[1::3], steps[1::3]), whole[1::3])


def test_it_is_a_well_formed_op(native_device):
    crops, steps = problem(3, 12)
    arguments = crops.to(native_device), as_table(steps), torch.bfloat16
    results = torch.library.opcheck(torch.ops.concept_kernels.render_view.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_wrong_arguments_are_named():
    crops, steps = problem(3, 12)
    with pytest.raises(TypeError, match=r"crops must be torch\.uint8"):
        render_view(crops.float(), steps)
    with pytest.raises(ValueError, match=r"\[B, S, S, 3\]"):
        render_view(crops[:, 1:], steps)
    with pytest.raises(ValueError, match=r"steps must have shape \[3\]"):
        render_view(crops, steps[1:])
    with pytest.raises(TypeError, match="VIEW_STEPS"):
        render_view(crops, np.zeros(3))
    with pytest.raises(TypeError, match="dtype must be"):
        render_view(crops, steps, torch.uint8)
    steps["sigma"][1] = np.nan
    with pytest.raises(ValueError, match="sigma must be from 0 to 32"):
        render_view(crops, steps)


@pytest.mark.gpu
def test_a_view_is_one_copy_and_one_kernel():
    crops, steps = problem(8, 64, chance=1)
    crops = crops.cuda()
    assert len(device_launches(lambda: render_view(crops, steps))) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", NATIVE_TYPES)
@pytest.mark.parametrize("shape", [(24, 126), (3, 32, 256), (2, 512, 128)])
def test_nt_xent_of_a_training_batch_takes_three_launches(shape, dtype):
    a, b = leaves(*random(2, *shape, dtype=dtype, device="cuda"))
    one = torch.ones((), device="cuda")
    assert len(device_launches(lambda: torch.autograd.grad(nt_xent(a, b), (a, b), one))) == 3
