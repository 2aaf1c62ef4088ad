"""Chooses the implementation for a device."""

from typing import Literal

import torch

from concept_kernels import plain
from concept_kernels.interface import Kernels


def backend(device: torch.device | str = "cpu") -> Literal["native", "fallback"]:
    return "fallback"


def kernels_for(tensor: torch.Tensor) -> Kernels:
    return plain.KERNELS
