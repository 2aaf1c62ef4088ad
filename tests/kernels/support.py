"""Independent float64 formulas, and the builds that the tests put behind the public functions."""

import dataclasses
from pathlib import Path

import torch

from concept_kernels import build, native, targets

NATIVE_SOURCES = Path(__file__).parent / "native"
CPU = torch.device("cpu")
# Gradients come back in the input's type, so its rounding sets the bound.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-3, torch.float16: 1.5e-3, torch.float64: 1e-12}
NATIVE_TYPES = [torch.float32, torch.bfloat16, torch.float16]


def random(*shape, seed=0, dtype=torch.float32, device=CPU):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def assert_near(got, expected, tolerance, floor=0.0):
    """Within a relative norm. `floor` is for results that underflow or cancel."""
    assert got.shape == expected.shape
    got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
    error, size = (got - expected).norm().item(), expected.norm().item()
    assert error <= tolerance * size + floor, f"error {error:.3g} in a result of size {size:.3g}"


def loss_and_gradients(loss_function, a, b, *arguments):
    a, b = leaves(a, b)
    loss = loss_function(a, b, *arguments)
    return loss.detach(), torch.stack(torch.autograd.grad(loss, (a, b)))


def simclr_loss(a, b, temperature):
    """Equation 1 of SimCLR, as log(1 + negatives / positive), which stays exact near zero."""
    rows = torch.cat([a, b], dim=-2)
    rows = rows / rows.norm(dim=-1, keepdim=True)
    powers = (rows @ rows.mT / temperature).exp()
    index = torch.arange(rows.shape[-2])
    same_image = index[:, None] % a.shape[-2] == index % a.shape[-2]
    positive = (powers * (same_image & (index[:, None] != index))).sum(-1)
    return ((powers * ~same_image).sum(-1) / positive).log1p().mean()


def mix_concept_by_concept(embeddings, weight, bias, override=None, mask=None):
    half = embeddings.shape[2] // 2
    mixed, logits = [], []
    for k in range(embeddings.shape[1]):
        logits.append(embeddings[:, k] @ weight[k] + bias[k])
        share = 1 / (1 + (-logits[k]).exp())
        if mask is not None:
            share = torch.where(mask[:, k], override[:, k], share)
        mixed.append(share[:, None] * embeddings[:, k, :half] + (1 - share[:, None]) * embeddings[:, k, half:])
    return torch.stack(mixed, dim=1), torch.stack(logits, dim=1)


def mixing_inputs(batch, concepts, half, dtype=torch.float32, device=CPU, intervene=True):
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    inputs = [
        random(batch, concepts, 2 * half, seed=1, dtype=dtype, device=device),
        random(concepts, 2 * half, seed=2, dtype=wide, device=device) / half**0.5,
        random(concepts, seed=3, dtype=wide, device=device),
    ]
    if intervene:
        inputs.append(random(batch, concepts, seed=4, dtype=wide, device=device).sigmoid())
        inputs.append(random(batch, concepts, seed=5, device=device) > 0.5)
    return inputs


def mixing_results(mix, inputs):
    """Both outputs, and the gradients of a fixed function of them whose weights every type holds exactly."""
    floats = leaves(*inputs[:4])
    outputs = mix(*floats, *inputs[4:])
    upstream = [random(*out.shape, seed=6).mul(8).round().div(8).to(out) for out in outputs]
    return [*outputs, *torch.autograd.grad(outputs, floats, upstream)]


def in_float64(inputs):
    return [tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu() for tensor in inputs]


def portable_kernels(lanes):
    """The portable build. With 16 lanes it runs the AVX-512 build's loops on any processor."""
    target = targets.cpu_target("portable")
    if lanes != 4:
        flags = (*target.flags, "-O0", f"-DCK_LANES={lanes}", "-Wno-psabi")
        target = dataclasses.replace(target, name=f"lanes{lanes}", flags=flags)
    return native.cpu_kernels(build.load(target))


def emulated_cuda_kernels(tile_side, fuses=False):
    emulator = (NATIVE_SOURCES / "cuda_emulator.h").read_bytes()
    flags = (*targets.COMMON_FLAGS, *targets.HOST_FLAGS, "-std=c++20", "-O0", "-pthread", f"-I{targets.SOURCES}")
    flags = (*flags, f"-DEMULATOR_VERSION={build._checksum(emulator)}")  # a new emulator needs a new build
    target = targets.Target("emulated", NATIVE_SOURCES / "emulated_ops.cpp", flags)
    return native.cuda_kernels(build.load(target), tile_side, fuses)
