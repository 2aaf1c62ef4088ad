"""Refuses wrong arguments before any kernel sees them."""

import sys

import numpy as np
import torch
from torch import Tensor

from concept_kernels.view_steps import LARGEST_SIGMA, VIEW_STEPS

FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_concept_mix(
    embeddings: Tensor, weight: Tensor, bias: Tensor, override: Tensor | None, mask: Tensor | None
) -> None:
    _check_tensor("embeddings", embeddings, FLOAT_TYPES)
    if embeddings.dim() != 3 or embeddings.shape[2] % 2 or embeddings.shape[2] == 0:
        raise ValueError(f"embeddings must have shape [B, K, 2m] with m > 0, got {list(embeddings.shape)}")
    batch, concepts, width = embeddings.shape
    _check_companion("weight", weight, FLOAT_TYPES, (concepts, width), "embeddings", embeddings)
    _check_companion("bias", bias, FLOAT_TYPES, (concepts,), "embeddings", embeddings)
    if (override is None) != (mask is None):
        raise ValueError("override and mask go together: pass both or neither")
    if override is not None and mask is not None:
        _check_companion("override", override, FLOAT_TYPES, (batch, concepts), "embeddings", embeddings)
        _check_companion("mask", mask, (torch.bool,), (batch, concepts), "embeddings", embeddings)


def check_nt_xent(a: Tensor, b: Tensor, temperature: float) -> None:
    _check_tensor("a", a, FLOAT_TYPES)
    if a.dim() not in (2, 3) or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [N, d] or [G, N, d] with d > 0, got {list(a.shape)}")
    _check_companion("b", b, (a.dtype,), tuple(a.shape), "a", a)
    if not isinstance(temperature, (int, float)):
        raise TypeError(f"temperature must be a Python number (it gets no gradient), got {type(temperature).__name__}")
    if not 0 < temperature <= sys.float_info.max:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")


def check_render_view(crops: Tensor, steps: np.ndarray, dtype: torch.dtype) -> None:
    _check_tensor("crops", crops, (torch.uint8,))
    if crops.dim() != 4 or crops.shape[3] != 3 or not 0 < crops.shape[1] == crops.shape[2]:
        raise ValueError(f"crops must have shape [B, S, S, 3] with S > 0, got {list(crops.shape)}")
    if not isinstance(steps, np.ndarray) or steps.dtype != VIEW_STEPS:
        raise TypeError("steps must be a NumPy array of the type VIEW_STEPS")
    if steps.shape != crops.shape[:1]:
        raise ValueError(f"steps must have shape [{len(crops)}] to match crops, got {list(steps.shape)}")
    if not ((steps["sigma"] >= 0) & (steps["sigma"] <= LARGEST_SIGMA)).all():
        raise ValueError(f"steps: sigma must be from 0 to {LARGEST_SIGMA}")
    if dtype not in FLOAT_TYPES[:3]:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOAT_TYPES[:3]))}, got {dtype}")


def _check_tensor(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def _check_companion(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], lead_name: str, lead: Tensor
) -> None:
    _check_tensor(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have shape {list(shape)} to match {lead_name} {list(lead.shape)}, got {list(tensor.shape)}"
        )
    if tensor.device != lead.device:
        raise ValueError(f"{name} is on {tensor.device} but {lead_name} is on {lead.device}: move them to one device")
