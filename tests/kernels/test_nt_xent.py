import math
from itertools import pairwise

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.speed.kernels_cases import lightly_loss
from benchmarks.timing import peak_megabytes
from concept_kernels import nt_xent, reference
from concept_kernels.backends import kernels_for
from tests.kernels.support import NATIVE_TYPES, TOLERANCE, assert_near, leaves, loss_and_gradients, random, simclr_loss


def views(*shape, likeness=0.0, **placement):
    a, noise = random(2, *shape)
    return [view.to(**placement) for view in (a, likeness * a + noise)]


def assert_matches_float64(a, b, temperature):
    loss, gradients = loss_and_gradients(nt_xent, a, b, temperature)
    exact_loss, exact_gradients = loss_and_gradients(simclr_loss, a.cpu().double(), b.cpu().double(), temperature)
    assert gradients.dtype == a.dtype
    assert_near(loss, exact_loss, min(TOLERANCE[a.dtype], 1e-3), floor=1e-30)
    assert_near(gradients, exact_gradients, TOLERANCE[a.dtype], floor=1e-30)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    groups=st.sampled_from([(), (1,), (3,)]),
    pairs=st.integers(1, 150),
    width=st.integers(3, 140),
    log_temperature=st.floats(-2, 0),
    likeness=st.sampled_from([0.0, 0.5, 2.0]),
)
def test_matches_float64(device, groups, pairs, width, log_temperature, likeness):
    assert_matches_float64(*views(*groups, pairs, width, likeness=likeness, device=device), 10**log_temperature)


@pytest.mark.parametrize(("shape", "temperature"), [((643, 33), 0.1), ((2, 515, 8), 0.01), ((513, 20), 1 / 59.9)])
def test_large_ragged_batches_match_float64(device, shape, temperature):
    assert_matches_float64(*views(*shape, likeness=1.0, device=device), temperature)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_types_match_float64(device, dtype):
    assert_matches_float64(*views(2, 70, 37, device=device, dtype=dtype), 0.2)


@pytest.mark.parametrize(
    ("shape", "temperature", "dtype"),
    [
        ((21, 5), 0.01, torch.float32),
        ((38, 8), 1.0, torch.float32),
        ((2, 3, 132), 0.1, torch.float32),
        ((20, 264), 0.5, torch.bfloat16),
        ((2, 4, 35), 0.2, torch.float16),
    ],
)
def test_cuda_source_matches_float64(emulated_cuda, shape, temperature, dtype):
    assert_matches_float64(*views(*shape, dtype=dtype), temperature)


def test_a_loss_near_zero_keeps_its_precision(any_device):
    a, b = views(6, 64, likeness=3.0, device=any_device)
    assert 0 < nt_xent(a, b, 0.01) < 1e-20
    assert_matches_float64(a, b, 0.01)


def test_rows_that_all_oppose_each_other_do_not_underflow(any_device):
    a = torch.tensor([[1.0, 0.1, 0.0], [-1.0, 0.0, 0.1]], device=any_device)
    b = torch.tensor([[-1.0, 0.2, 0.0], [-1.0, -0.1, 0.3]], device=any_device)
    assert_matches_float64(a, b, 0.01)


@pytest.mark.parametrize("temperature", [0.5, 0.01])
def test_agrees_with_lightly_and_the_reference(native_device, temperature):
    if (loss_class := lightly_loss()) is None:
        pytest.skip("needs lightly")
    a, b = views(24, 126, device=native_device)
    ours = loss_and_gradients(nt_xent, a, b, temperature)
    for theirs in (
        loss_and_gradients(loss_class(temperature), a, b),
        loss_and_gradients(reference.nt_xent, a, b, temperature),
    ):
        assert_near(ours[0], theirs[0], 1e-5)
        assert_near(ours[1], theirs[1], 1e-4)


def assert_parts_equal_the_whole(a, b, temperature, cuts, tolerance=1e-4):
    kernels, parts = kernels_for(a), [(first, end - first) for first, end in pairwise(cuts)]
    lse = torch.cat([kernels.negative_lse(a, b, temperature, *part) for part in parts], dim=1)
    losses, gradients = zip(*(kernels.nt_xent(a, b, temperature, *part, lse, True) for part in parts), strict=True)
    exact_loss, exact_gradients = loss_and_gradients(simclr_loss, a.cpu().double(), b.cpu().double(), temperature)
    assert_near(torch.stack(losses), exact_loss.expand(len(parts)), tolerance / 10)
    assert_near(torch.cat(gradients, dim=2), exact_gradients, tolerance)


def test_each_part_of_a_batch_finishes_its_own_gradient(any_device):
    assert_parts_equal_the_whole(*views(2, 5, 6, device=any_device), 0.3, cuts=[0, 1, 1, 4, 5])


@pytest.mark.parametrize(("pairs", "temperature"), [(300, 0.01), (600, 0.5)])
def test_parts_that_span_many_tiles(device, pairs, temperature):
    assert_parts_equal_the_whole(*views(1, pairs, 9, device=device), temperature, cuts=[0, 3, 290, pairs])


@pytest.mark.parametrize(
    ("shape", "temperature", "cuts"),
    [((2, 9, 70), 0.05, [0, 9]), ((1, 69, 20), 0.5, [0, 0, 3, 69]), ((1, 5, 131), 0.2, [0, 1, 5])],
)
def test_fused_sweeps_match_float64(tensor_cores, shape, temperature, cuts):
    a, b = views(*shape, likeness=0.5, device=tensor_cores, dtype=torch.bfloat16)
    assert_parts_equal_the_whole(a, b, temperature, cuts, tolerance=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2051, 128), (3, 70, 64), (1030, 250), (600, 300)])
@pytest.mark.parametrize("temperature", [0.5, 0.02])
def test_large_batches_of_16_bits_match_float64_and_repeat(shape, temperature):
    a, b = views(*shape, likeness=0.2, device="cuda", dtype=torch.bfloat16)
    assert_matches_float64(a, b, temperature)
    assert torch.equal(*(loss_and_gradients(nt_xent, a, b, temperature)[1] for _ in range(2)))
    a[-1, -1] = math.nan
    assert nt_xent(a, b, temperature).isnan()


@pytest.mark.parametrize("dtype", NATIVE_TYPES)
def test_zero_and_duplicate_rows_are_finite(any_device, dtype):
    a, b = views(4, 8, device=any_device, dtype=dtype)
    a[0] = 0
    a[1] = b[1] = a[2]
    loss, gradients = loss_and_gradients(nt_xent, a, b, 0.1)
    exact_loss, exact_gradients = loss_and_gradients(reference.nt_xent, a.double(), b.double(), 0.1)
    assert_near(loss, exact_loss, 1e-3)
    assert_near(gradients, exact_gradients, 1e-2)
    assert not gradients[0, 0].any()


def test_all_rows_zero_gives_the_loss_of_chance(any_device):
    zeros = torch.zeros(3, 4, dtype=torch.float16, device=any_device)
    loss, gradients = loss_and_gradients(nt_xent, zeros, zeros)
    assert loss.item() == pytest.approx(math.log(5))
    assert not gradients.any()


@pytest.mark.parametrize("shape", [(1, 4), (0, 4), (2, 0, 4), (0, 3, 4)])
@pytest.mark.parametrize("temperature", [0.5, 0.01])
def test_without_negatives_the_loss_is_zero(any_device, shape, temperature):
    loss, gradients = loss_and_gradients(nt_xent, *views(*shape, device=any_device), temperature)
    assert loss == 0
    assert gradients.shape == (2, *shape)
    assert not gradients.any()


@pytest.mark.parametrize(
    ("pairs", "poison", "temperature", "dtype"),
    [
        (3, math.nan, 0.5, torch.float32),
        (3, math.nan, 0.01, torch.bfloat16),
        (3, math.inf, 0.5, torch.float16),
        (1, math.nan, 0.5, torch.float32),
    ],
)
def test_nan_in_gives_nan_out(any_device, pairs, poison, temperature, dtype):
    a, b = views(pairs, 5, device=any_device, dtype=dtype)
    b[-1, 2] = poison
    loss, gradients = loss_and_gradients(nt_xent, a, b, temperature)
    assert loss.isnan()
    assert gradients.isnan().all()


def test_strided_and_misaligned_input(any_device):
    a = random(8, 3, device=any_device).T
    b = random(25, seed=1, device=any_device)[1:].view(3, 8)
    assert_matches_float64(a, b, 0.5)


@pytest.mark.parametrize("shape", [(300, 40), (700, 24), (5, 100, 16)])
def test_same_bits_on_every_run_and_any_number_of_threads(native_device, set_threads, shape):
    a, b = views(*shape, device=native_device)
    runs = []
    for threads in (1, 2, 2, 3):
        set_threads(threads)
        runs.append(loss_and_gradients(nt_xent, a, b))
    assert all(torch.equal(loss, runs[0][0]) and torch.equal(gradients, runs[0][1]) for loss, gradients in runs)


def test_a_loss_scale_rescues_small_float16_gradients(native_device):
    a, b = (1000 * view for view in views(200, 64, device=native_device, dtype=torch.float16))
    _, gradients = loss_and_gradients(lambda a, b: 2**15 * nt_xent(a, b), a, b)
    _, exact = loss_and_gradients(simclr_loss, a.cpu().double(), b.cpu().double(), 0.5)
    assert exact.abs().max() < torch.finfo(torch.float16).smallest_normal
    assert_near(gradients, 2**15 * exact, TOLERANCE[torch.float16])


def test_one_view_may_be_constant_and_the_loss_changed_in_place(native_device):
    a, b = views(9, 7, device=native_device)
    loss, gradients = loss_and_gradients(nt_xent, a, b)
    with torch.inference_mode():
        assert nt_xent(a, b) == loss
    (b,) = leaves(b)
    nt_xent(a, b).mul_(2).backward()
    assert torch.equal(b.grad, 2 * gradients[1])


@pytest.mark.parametrize("path", ["auto", "fallback"])
def test_memory_stays_far_below_the_similarity_matrix(monkeypatch, path):
    monkeypatch.setenv("CONCEPT_KERNELS", path)
    a, b = views(4096, 8)
    nt_xent(a[:2], b[:2])
    peak = peak_megabytes(lambda: loss_and_gradients(nt_xent, a, b))
    if peak is None:
        pytest.skip("this system does not report peak memory")
    assert peak < 8192**2 * 4 / 1e6 / 4
