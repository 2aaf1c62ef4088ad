"""Sends large matrix products to oneDNN on AMD's CPUs, where torch's default, MKL, forgoes AVX-512."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MOST_TOKENS = 1024
"""Beyond them, the attention weights take too much memory to be held at once."""


def quick_products(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """For passes without gradients. The results differ by rounding only."""
    # Nearly all of Intel's CPUs with the first have the second.
    is_amd = torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
    return OneDnnProducts() if device.type == "cpu" and is_amd else contextlib.nullcontext()


class OneDnnProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            function = _linear
        elif function is F.scaled_dot_product_attention:
            function = _attention
        return function(*args, **kwargs or {})


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_float32 = input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")  # bfloat16 is oneDNN's already
    if not is_float32 or weight.ndim != 2 or not weight.numel():
        return F.linear(input, weight, bias)
    bias = None if bias is None else bias.expand(len(weight)).contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """The fused kernel multiplies with MKL, and plain bfloat16 products go to oneDNN."""
    others = (*more, *(own for name, own in options.items() if name != "scale"))
    is_plain = not any(isinstance(own, Tensor) or own for own in others)
    if query.dtype != torch.bfloat16 or not is_plain or key.shape[-2] > _MOST_TOKENS:
        return F.scaled_dot_product_attention(query, key, value, *more, **options)
    key = key - key.mean(-2, keepdim=True)  # the same weights from smaller scores, which round less
    return ((query * (options.get("scale") or query.shape[-1] ** -0.5)) @ key.mT).softmax(-1) @ value
