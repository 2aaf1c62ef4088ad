"""Fused concept mixing, NT-Xent and views for PyTorch, in C++ and CUDA, with a plain-torch path behind them."""

from concept_kernels import reference
from concept_kernels.backends import backend
from concept_kernels.contrast import nt_xent
from concept_kernels.mixing import concept_mix
from concept_kernels.view_steps import VIEW_STEPS
from concept_kernels.views import render_view

__all__ = ["VIEW_STEPS", "backend", "concept_mix", "nt_xent", "reference", "render_view"]
