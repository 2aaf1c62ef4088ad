import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from concept_kernels import concept_mix, reference
from tests.kernels.support import (
    NATIVE_TYPES,
    TOLERANCE,
    assert_near,
    in_float64,
    mix_concept_by_concept,
    mixing_inputs,
    mixing_results,
)


def assert_matches_float64(inputs, mix=concept_mix):
    results = mixing_results(mix, inputs)
    assert results[0].dtype == results[2].dtype == inputs[0].dtype
    # Logits and parameter gradients are float32 sums, and are held to float32's bound whatever the embeddings' type.
    for got, expected in zip(results, mixing_results(mix_concept_by_concept, in_float64(inputs)), strict=True):
        assert_near(got, expected, TOLERANCE[got.dtype])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    batch=st.integers(1, 40),
    concepts=st.integers(1, 12),
    half=st.integers(1, 70),
    dtype=st.sampled_from([*NATIVE_TYPES, torch.float64]),
    intervene=st.booleans(),
)
def test_matches_a_float64_loop_over_concepts(device, batch, concepts, half, dtype, intervene):
    assert_matches_float64(mixing_inputs(batch, concepts, half, dtype, device, intervene))


@pytest.mark.parametrize("shape", [(131, 23, 64), (1100, 3, 264)])
def test_batches_cut_into_many_slices(device, shape):
    assert_matches_float64(mixing_inputs(*shape, device=device))


@pytest.mark.parametrize(
    ("shape", "dtype", "intervene"),
    [
        ((1, 1, 1), torch.float32, False),
        ((7, 5, 12), torch.float32, True),
        ((5, 2, 37), torch.float32, True),
        ((1030, 1, 4), torch.float32, False),
        ((9, 3, 64), torch.bfloat16, True),
        ((6, 2, 264), torch.float16, False),
        ((3, 4, 7), torch.bfloat16, False),
    ],
)
def test_cuda_source_matches_float64(emulated_cuda, shape, dtype, intervene):
    assert_matches_float64(mixing_inputs(*shape, dtype, intervene=intervene))


def test_the_reference_matches_the_loop():
    assert_matches_float64(mixing_inputs(5, 4, 3, torch.float64), reference.concept_mix)


def test_strided_and_misaligned_input(any_device):
    embeddings, *others = mixing_inputs(3, 4, 8, device=any_device)
    others = [torch.stack([tensor, tensor], dim=-1)[..., 0] for tensor in others]
    assert_matches_float64([embeddings.mT.contiguous().mT, *others])
    shifted = torch.cat([embeddings.new_zeros(1), embeddings.flatten()])[1:].view_as(embeddings)
    assert_matches_float64([shifted, *others])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_values_are_read_and_rounded_exactly_as_torch_does(device, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    values = values[(values.abs() > 1e-30) & values.isfinite()]
    # The mean of two neighbours is a tie, and 1.5 times a value overflows at the top of the range.
    for share, positive, negative in [(0.5, values[1:], values[:-1]), (1.5, values, torch.zeros_like(values))]:
        embeddings = torch.cat([positive, negative]).view(1, 1, -1)
        one = torch.ones(1, 1, device=device)
        mixed, _ = concept_mix(embeddings, torch.zeros_like(embeddings[0]), one[0], share * one, one.bool())
        assert torch.equal(mixed.flatten(), (share * positive.float() + (1 - share) * negative.float()).to(dtype))


def test_saturated_scores_pick_one_half(any_device):
    embeddings, weight, _ = mixing_inputs(2, 2, 5, device=any_device, intervene=False)
    bias = torch.tensor([1e4, -1e4], device=any_device)
    mixed, *others = mixing_results(concept_mix, [embeddings, weight, bias])
    assert torch.equal(mixed, torch.stack([embeddings[:, 0, :5], embeddings[:, 1, 5:]], dim=1))
    assert all(result.isfinite().all() for result in others)


@pytest.mark.parametrize("dtype", NATIVE_TYPES)
def test_nan_reaches_its_own_row_and_no_other(any_device, dtype):
    inputs = mixing_inputs(3, 2, 9, dtype, any_device, intervene=False)
    inputs[0][1, 0, 4] = math.nan
    mixed, logits, grad_embeddings, *_ = mixing_results(concept_mix, inputs)
    poisoned = inputs[0].isnan().any(-1)
    assert torch.equal(logits.isnan(), poisoned)
    for result in mixed, grad_embeddings:
        assert torch.equal(result.isnan(), poisoned[..., None].expand_as(result))


def test_override_is_not_read_outside_the_mask(any_device):
    *inputs, override, mask = mixing_inputs(4, 3, 5, device=any_device)
    expected = mixing_results(concept_mix, [*inputs, override, mask])
    got = mixing_results(concept_mix, [*inputs, override.masked_fill(~mask, math.nan), mask])
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize(("batch", "concepts"), [(0, 3), (3, 0)])
def test_empty_input_gives_zero_parameter_gradients(native_device, batch, concepts):
    inputs = mixing_inputs(batch, concepts, 4, device=native_device)
    mixed, logits, *gradients = mixing_results(concept_mix, inputs)
    assert (mixed.shape, logits.shape) == ((batch, concepts, 4), (batch, concepts))
    assert all(map(torch.equal, gradients, map(torch.zeros_like, inputs[:4])))


def test_same_bits_on_every_run_and_any_number_of_threads(native_device, set_threads):
    inputs, runs = mixing_inputs(200, 30, 32, device=native_device), []
    for threads in (1, 2, 2, 3):
        set_threads(threads)
        runs.append(mixing_results(concept_mix, inputs))
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)
