"""The cases of the kernel benchmark: for each, one forward and backward pass by us, by each peer, and the floor."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import concept_kernels
from benchmarks.timing import Work
from data_shards import View
from data_shards.loaders.render import render
from data_shards.loaders.view_plan import plan_view
from data_shards.randomness import Draws

OURS, FALLBACK, FLOOR = "concept_kernels", "concept_kernels, plain path", "floor"
_GPU_SHAPES = [(2, 24, 126), (3, 128, 256), (512, 128), (2048, 128), (16384, 128), (8192, 256), (8192, 512)]


@dataclass
class Case:
    name: str
    dtype: torch.dtype
    works: dict[str, Work]
    floor_scale: float = 1.0  # the floor is this many times its timed work
    can_be_captured: bool = True


def lightly_loss() -> type | None:
    os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # some releases go online when imported
    try:
        from lightly.loss import NTXentLoss
    except ImportError:
        return None
    return NTXentLoss


def dense_nt_xent(a: Tensor, b: Tensor, temperature: float) -> Tensor:
    unit = F.normalize(torch.cat([a, b], dim=-2), dim=-1)
    index = torch.arange(unit.shape[-2], device=a.device)
    logits = ((unit / temperature) @ unit.mT).masked_fill(index[:, None] == index, -torch.inf)
    partners = index.roll(a.shape[-2]).expand(unit.shape[:-1])
    return F.cross_entropy(logits.flatten(0, -2), partners.flatten())


def packed_mix(embeddings: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    logits = (embeddings * weight.to(embeddings.dtype)).sum(-1) + bias
    positive, negative = embeddings.chunk(2, dim=-1)
    return torch.lerp(negative, positive, logits.sigmoid().unsqueeze(-1).to(embeddings.dtype)), logits


def layer_per_concept_mix(embeddings: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    mixed, logits = [], []
    layers = zip(weight.to(embeddings.dtype).split(1), bias.to(embeddings.dtype).split(1), strict=True)
    for embedding, layer in zip(embeddings.unbind(1), layers, strict=True):
        logits.append(F.linear(embedding, *layer))
        share = logits[-1].sigmoid()
        positive, negative = embedding.chunk(2, dim=-1)
        mixed.append(share * positive + (1 - share) * negative)
    return torch.stack(mixed, dim=1), torch.cat(logits, dim=1).float()


def nt_xent_case(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    temperature: float = 0.5,
    peers: bool = True,
    compiled: bool = True,
) -> Case:
    a, b = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(2))

    def passes(loss: Callable) -> Work:
        return lambda: torch.autograd.grad(loss(a, b, temperature), (a, b))

    works = {OURS: passes(concept_kernels.nt_xent)}
    if peers:
        works[FALLBACK] = partial(_on_plain_path, works[OURS])
        if compiled:
            works["torch.compile"] = passes(torch.compile(dense_nt_xent, fullgraph=True, dynamic=False))
        works["dense torch"] = passes(dense_nt_xent)
    if peers and (loss_class := lightly_loss()):
        module = loss_class(temperature)
        works["lightly"] = passes(lambda a, b, _: module(a, b) if a.dim() == 2 else sum(map(module, a, b)) / len(a))

    # The floor is 4 rows^2 d operations a batch, at the rate of the vendor's product on a shape that suits it.
    side, depth = (2048, 128) if device.type == "cpu" else (4096, 4096)
    factor, out = (torch.randn(side, columns, dtype=dtype, device=device) for columns in (depth, side))
    works[FLOOR] = lambda: torch.mm(factor, factor.T, out=out)
    *groups, pairs, width = shape
    name = "NT-Xent, " + "".join(f"{count} x " for count in groups) + f"{pairs:,} pairs, d {width}"
    name += "" if temperature == 0.5 else f", temperature {temperature}"
    return Case(name, dtype, works, floor_scale=16 * pairs * a.numel() / (2 * side**2 * depth))


def mixing_case(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Case:
    batch, concepts, half = shape
    embeddings = torch.randn(batch, concepts, 2 * half, dtype=dtype, device=device)
    weight, bias = torch.randn(concepts, 2 * half, device=device) / half**0.5, torch.randn(concepts, device=device)
    inputs = [tensor.requires_grad_() for tensor in (embeddings, weight, bias)]
    upstream = torch.randn(shape, dtype=dtype, device=device), torch.randn(batch, concepts, device=device)

    def passes(mix: Callable) -> Work:
        return lambda: torch.autograd.grad(mix(*inputs), inputs, upstream)

    # The floor is a copy of as many bytes: embeddings twice, their gradient, the mixture and its gradient.
    source, destination = (torch.randn(2, *embeddings.shape, dtype=dtype, device=device) for _ in range(2))
    works: dict[str, Work] = {
        OURS: passes(concept_kernels.concept_mix),
        FALLBACK: partial(_on_plain_path, passes(concept_kernels.concept_mix)),
        "torch.compile": passes(torch.compile(packed_mix, fullgraph=True, dynamic=False)),
        "packed torch": passes(packed_mix),
        "a layer per concept": passes(layer_per_concept_mix),
        FLOOR: lambda: destination.copy_(source),
    }
    return Case(f"Mixing, B {batch:,}, K {concepts}, m {half}", dtype, works)


def view_case(count: int, size: int, dtype: torch.dtype, device: torch.device) -> Case:
    """`unified`'s strong view of photos, with blur as well. The floor only turns the bytes into floats."""
    view = View(size, flip=0.5, rotate=15, zoom=0.25, jitter=0.5, brightness=0.4, contrast=0.4, saturation=0.4, hue=0.1)
    view = replace(view, greyscale=0.2, blur=0.5, convolve=0.6, erase=0.4)
    plan = plan_view(view, np.full((count, 2), size), Draws((0,), np.arange(count)))
    crops = torch.randint(256, (count, size, size, 3), dtype=torch.uint8, device=device)
    ours = partial(render, crops, plan, device, dtype=dtype)
    works: dict[str, Work] = {OURS: ours, FALLBACK: partial(_on_plain_path, ours), FLOOR: lambda: crops.to(dtype)}
    return Case(f"A strong view, B {count}, {size} px", dtype, works, can_be_captured=False)


def tiny_cases(device: torch.device) -> list[Callable[[], Case]]:
    return [
        partial(nt_xent_case, (2, 4, 8), torch.float32, device, compiled=False),
        partial(view_case, 4, 16, torch.bfloat16, device),
    ]


def cases(device: torch.device) -> list[Callable[[], Case]]:
    if device.type == "cuda":
        return [
            *(partial(nt_xent_case, shape, torch.bfloat16, device) for shape in _GPU_SHAPES),
            partial(nt_xent_case, (4096, 128), torch.float32, device),
            partial(view_case, 32, 224, torch.bfloat16, device),
            partial(view_case, 256, 224, torch.bfloat16, device),
            partial(mixing_case, (4096, 112, 64), torch.bfloat16, device),
        ]
    return [
        partial(nt_xent_case, (24, 126), torch.float32, device),
        partial(nt_xent_case, (256, 128), torch.float32, device),
        partial(nt_xent_case, (16, 64, 64), torch.float32, device),
        partial(mixing_case, (256, 112, 64), torch.float32, device),
        partial(mixing_case, (256, 112, 64), torch.bfloat16, device),
        partial(view_case, 32, 224, torch.float32, device),
        partial(nt_xent_case, (4096, 128), torch.float32, device),
        partial(nt_xent_case, (4096, 128), torch.float32, device, temperature=0.01, peers=False),
        partial(nt_xent_case, (32768, 128), torch.float32, device, peers=False),
    ]


def _on_plain_path(work: Work) -> object:
    before = os.environ.get("CONCEPT_KERNELS", "auto")
    os.environ["CONCEPT_KERNELS"] = "fallback"
    try:
        return work()
    finally:
        os.environ["CONCEPT_KERNELS"] = before
