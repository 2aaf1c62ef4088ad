"""Fused concept mixing and NT-Xent for PyTorch, in C++ and CUDA, with a plain-torch path behind them."""

from concept_kernels import reference
from concept_kernels.backends import backend
from concept_kernels.contrast import nt_xent
from concept_kernels.mixing import concept_mix

__all__ = ["backend", "concept_mix", "nt_xent", "reference"]
