"""The concept mixing op: its public function, registration and autograd formula."""

from typing import Any

import torch
from torch import Tensor

from concept_kernels import plain, reference
from concept_kernels.arguments import check_concept_mix
from concept_kernels.backends import kernels_for
from concept_kernels.registration import needs_reference, register, register_differentiable


def concept_mix(
    embeddings: Tensor, weight: Tensor, bias: Tensor, override: Tensor | None = None, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Scores each concept and mixes its positive and negative embedding by the score, in one pass.

    Args:
        embeddings: [B, K, 2m], the positive half first.
        weight: [K, 2m], one scorer a concept.
        bias: [K].
        override: [B, K]. Where `mask` is true it replaces sigmoid(logit) in the mixture. Logits are unchanged.
        mask: [B, K], boolean.

    Returns:
        mixed, [B, K, m] in the type of `embeddings`, and logits, [B, K] in float32 (float64 for float64 embeddings).
    """
    check_concept_mix(embeddings, weight, bias, override, mask)
    if needs_reference():
        return reference.concept_mix(embeddings, weight, bias, override, mask)
    dtype = reference.sum_dtype(embeddings)
    override = None if override is None else override.to(dtype)
    return _op(embeddings.contiguous(), weight.to(dtype), bias.to(dtype), override, mask)


def _forward(embeddings: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor]:
    return kernels_for(embeddings).mix_forward(embeddings, *others)


def _backward(grad_mixed: Tensor, *others: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return kernels_for(grad_mixed).mix_backward(grad_mixed, *others)


def _forward_shapes(embeddings: Tensor, weight: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    batch, concepts, width = embeddings.shape
    return embeddings.new_empty(batch, concepts, width // 2), weight.new_empty(batch, concepts)


def _backward_shapes(
    grad_mixed: Tensor,
    grad_logits: Tensor,
    embeddings: Tensor,
    weight: Tensor,
    logits: Tensor,
    override: Tensor | None,
    mask: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        embeddings.new_empty(embeddings.shape),
        weight.new_empty(weight.shape),
        weight.new_empty(weight.shape[0]),
        weight.new_empty(0 if override is None else override.shape),
    )


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    embeddings, weight, _, override, mask = inputs
    ctx.has_override = override is not None
    ctx.save_for_backward(embeddings, weight, output[1], override, mask)


def _differentiate(ctx: Any, grad_mixed: Tensor, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
    # Grad mode is on here only under create_graph=True, where the formula itself must be differentiable.
    formula = plain.mix_backward if torch.is_grad_enabled() else _backward_op
    *gradients, grad_override = formula(grad_mixed, grad_logits, *ctx.saved_tensors)
    return *gradients, grad_override if ctx.has_override else None, None


_backward_op = register(
    "concept_mix_backward",
    "(Tensor grad_mixed, Tensor grad_logits, Tensor embeddings, Tensor weight, Tensor logits, Tensor? override,"
    " Tensor? mask) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_shapes,
)
_op = register_differentiable(
    "concept_mix",
    "(Tensor embeddings, Tensor weight, Tensor bias, Tensor? override, Tensor? mask) -> (Tensor, Tensor)",
    _forward,
    _forward_shapes,
    _save,
    _differentiate,
)
