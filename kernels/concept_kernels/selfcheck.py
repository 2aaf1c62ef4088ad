"""A quick comparison of native kernels with float64 plain torch, run on a device's first use."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from concept_kernels import plain, reference
from concept_kernels.interface import Kernels
from concept_kernels.view_steps import VIEW_STEPS, as_table

# Wide enough for TF32 or bfloat16 matrix products, which the user may have allowed. A broken build is far outside.
TOLERANCE = 2e-2
# A width for vector loads and a ragged one, in every type.
WIDTHS = (16, 11)
LARGE_WIDTH = 128  # several CUDA blocks then share a view, and a band of NT-Xent's rows
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class MismatchError(RuntimeError):
    """Native kernels gave a wrong result."""


def check(kernels: Kernels, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)  # leaves the user's random numbers alone
    cases = [*itertools.product(DTYPES, WIDTHS), *[(torch.bfloat16, LARGE_WIDTH)] * (device.type == "cuda")]
    for dtype, width in cases:
        for name, got, expected in _results(kernels, device, dtype, width, generator):
            error = float((got.cpu().double() - expected).norm() / expected.norm())
            if not error < TOLERANCE:
                raise MismatchError(f"{name} in {dtype} has a relative error of {error:.2g}")


def _results(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, width: int, generator: torch.Generator
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields a name, the native result and the right one. Needs no autograd, which is off inside an op."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def there(*tensors: Tensor) -> list[Tensor]:
        return [tensor.to(device) for tensor in tensors]

    def exact(*tensors: Tensor) -> list[Tensor]:
        return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]

    embeddings, weight, bias = random(5, 3, 2 * width).to(dtype), random(3, 2 * width) / width, random(3)
    intervention = random(5, 3).sigmoid(), random(5, 3) > 0
    inputs = (embeddings, weight, bias, *intervention)
    mixed, logits = reference.concept_mix(*exact(*inputs))
    for got, expected in zip(kernels.mix_forward(*there(*inputs)), (mixed, logits), strict=True):
        yield "concept_mix", got, expected

    saved = (random(5, 3, width).to(dtype), random(5, 3), embeddings, weight, logits.float(), *intervention)
    for got, expected in zip(kernels.mix_backward(*there(*saved)), plain.mix_backward(*exact(*saved)), strict=True):
        yield "concept_mix's gradient", got, expected

    pairs = width + 2
    a, b = random(2, 2, pairs, width).to(dtype)
    exact_gradient = plain.KERNELS.nt_xent(*exact(a, b), 0.5, 0, pairs, None, True)[1]
    # In one call, and in the two that several ranks make, which a GPU serves with the kernels for large batches.
    for lse in (None, kernels.negative_lse(*there(a, b), 0.5, 0, pairs)):
        loss, gradient = kernels.nt_xent(*there(a, b), 0.5, 0, pairs, lse, True)
        yield "nt_xent", loss, reference.nt_xent(a.double(), b.double(), 0.5)
        yield "nt_xent's gradient", gradient, exact_gradient

    crops, table = (random(1, width, width, 3).sigmoid() * 255).byte(), _every_view_step(generator)
    view = kernels.render_view(crops.to(device), table, dtype)
    yield "render_view", view, plain.KERNELS.render_view(crops, table, torch.float64)


def _every_view_step(generator: torch.Generator) -> Tensor:
    steps = np.zeros(1, VIEW_STEPS)
    table = as_table(steps).uniform_(-0.3, 0.3, generator=generator)  # any switch but 0 is on
    steps["warp"] += np.eye(2, 3)
    steps["matrix"] += np.eye(3)
    steps["gain"], steps["sigma"], steps["erased"] = 1.1, 0.7, (2, 5)
    return table
