"""The ops under torch's machinery: opcheck, compile, autocast, higher derivatives, export and CUDA graphs."""

import pytest
import torch

from concept_kernels import backend, concept_mix, nt_xent, reference
from tests.kernels.support import (
    TOLERANCE,
    assert_near,
    leaves,
    loss_and_gradients,
    mix_concept_by_concept,
    mixing_inputs,
    mixing_results,
    random,
    simclr_loss,
)


def both_ops(embeddings, weight, bias, override, mask, mix=concept_mix, contrast=nt_xent):
    mixed, logits = mix(embeddings, weight, bias, override, mask)
    a, b = mixed.transpose(0, 1).chunk(2, dim=1)
    return contrast(a, b, 0.3), logits


def both_formulas(*inputs):
    return both_ops(*inputs, mix=mix_concept_by_concept, contrast=simclr_loss)


@pytest.mark.parametrize(
    ("dtype", "intervene"), [(torch.float32, True), (torch.bfloat16, False), (torch.float64, True)]
)
def test_opcheck_concept_mix(native_device, dtype, intervene):
    *floats, mask = mixing_inputs(3, 4, 5, dtype, native_device)
    *inputs, override = leaves(*floats)
    intervention = (override, mask) if intervene else (None, None)
    results = torch.library.opcheck(torch.ops.concept_kernels.concept_mix.default, (*inputs, *intervention))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("shape", "dtype"), [((5, 7), torch.float32), ((2, 5, 7), torch.bfloat16)])
def test_opcheck_nt_xent(native_device, shape, dtype):
    a, b = leaves(*random(2, *shape, dtype=dtype, device=native_device))
    results = torch.library.opcheck(torch.ops.concept_kernels.nt_xent.default, (a, b, 0.5, True, None))
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_into_one_graph_for_any_batch_size(native_device):
    compiled = torch.compile(both_ops, fullgraph=True, dynamic=True)
    for batch in (6, 10):
        inputs = mixing_inputs(batch, 3, 8, device=native_device)
        for got, expected in zip(mixing_results(compiled, inputs), mixing_results(both_ops, inputs), strict=True):
            assert_near(got, expected, 1e-6)


def test_a_compiled_graph_holds_the_fused_ops():
    graphs = []
    torch.compile(both_ops, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(
        *mixing_inputs(4, 3, 2)
    )
    assert "concept_kernels.concept_mix" in graphs[0].code
    assert "concept_kernels.nt_xent" in graphs[0].code


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_changes_no_bit(device, dtype):
    inputs = mixing_inputs(6, 3, 8, dtype, device)
    a, b = random(2, 520, 8, device=device)
    expected = [*mixing_results(both_ops, inputs), *loss_and_gradients(nt_xent, a, b)]
    with torch.autocast(device.type, dtype):
        got = [*mixing_results(both_ops, inputs), *loss_and_gradients(nt_xent, a, b)]
    assert got[0].dtype == got[1].dtype == torch.float32
    assert all(map(torch.equal, got, expected))


def test_parameters_may_be_16_bit_too(native_device):
    inputs = [tensor.bfloat16() for tensor in mixing_inputs(6, 3, 8, device=native_device, intervene=False)]
    exact = mixing_results(mix_concept_by_concept, [tensor.double() for tensor in inputs])
    for got, expected in zip(mixing_results(concept_mix, inputs), exact, strict=True):
        assert_near(got, expected, TOLERANCE[torch.bfloat16])


def test_first_and_second_derivatives_match_finite_differences():
    *floats, mask = mixing_inputs(4, 2, 3, torch.float64)
    assert torch.autograd.gradcheck(lambda *x: both_ops(*x, mask), leaves(*floats), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *x: both_ops(*x, mask), leaves(*floats), fast_mode=True)


def test_a_gradient_penalty_on_native_kernels_matches_float64(native_device):
    def penalty_gradients(function, floats, mask):
        floats = leaves(*floats)
        (gradient,) = torch.autograd.grad(function(*floats, mask)[0], floats[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), floats)

    *floats, mask = mixing_inputs(6, 3, 5, device=native_device)
    exact = penalty_gradients(both_formulas, [tensor.cpu().double() for tensor in floats], mask.cpu())
    for got, expected in zip(penalty_gradients(both_ops, floats, mask), exact, strict=True):
        assert_near(got, expected, 1e-4)


def test_torch_func_transforms():
    a, b = random(2, 3, 5, 4)
    gradients = torch.func.vmap(torch.func.grad(nt_xent))(a, b)
    assert_near(gradients, 3 * loss_and_gradients(nt_xent, a, b)[1][0], 1e-5)


def test_an_exported_model_needs_no_custom_op():
    class Model(torch.nn.Module):
        def forward(self, *inputs):
            return concept_mix(*inputs)

    inputs = tuple(mixing_inputs(4, 3, 2))
    exported = torch.export.export(Model(), inputs)
    assert "concept_kernels" not in exported.graph_module.code
    assert_near(exported.module()(*inputs)[0], reference.concept_mix(*inputs)[0], 1e-6)


def test_meta_tensors_give_shapes():
    loss, logits = both_ops(*mixing_inputs(4, 3, 2, device="meta"))
    assert (loss.shape, logits.shape, loss.is_meta) == ((), (4, 3), True)


@pytest.mark.gpu
def test_replays_in_a_cuda_graph_on_a_side_stream():
    assert backend("cuda") == "native"
    *floats, mask = mixing_inputs(64, 5, 16, torch.bfloat16, "cuda")

    def step():
        inputs = leaves(*floats)
        loss, logits = both_ops(*inputs, mask)
        return [loss.detach(), *torch.autograd.grad(loss + logits.mean(), inputs)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    floats[0].copy_(random(*floats[0].shape, seed=9))
    graph.replay()
    for got, expected in zip(captured, step(), strict=True):
        assert_near(got, expected, 1e-3)


@pytest.mark.gpu
def test_never_waits_for_the_gpu():
    assert backend("cuda") == "native"
    *floats, mask = mixing_inputs(64, 5, 16, device="cuda")
    floats = leaves(*floats)
    torch.cuda.set_sync_debug_mode("error")
    try:
        both_ops(*floats, mask)[0].backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert floats[0].grad.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_several_full_size_gpu_tiles(dtype):
    a, b = random(2, 4501, 128, dtype=dtype, device="cuda")
    loss, gradients = loss_and_gradients(nt_xent, a, b, 0.1)
    exact_loss, exact_gradients = loss_and_gradients(reference.nt_xent, a.double(), b.double(), 0.1)
    assert_near(loss, exact_loss, 1e-4)
    assert_near(gradients, exact_gradients, TOLERANCE[dtype])
