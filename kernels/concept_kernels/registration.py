"""Registers ops with torch, and decides how a call reaches them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

NAMESPACE = "concept_kernels"
_library = torch.library.Library(NAMESPACE, "DEF")


def register(name: str, signature: str, compute: Callable, shapes: Callable, eager: Callable | None = None) -> Callable:
    """Returns a function that calls the new op or, when nothing is tracing, `eager` (by default `compute`).

    The trip through the dispatcher's Python layers takes longer than a small kernel does.
    """
    _library.define(name + signature, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes, lib=_library)
    op, shortcut = getattr(getattr(torch.ops, NAMESPACE), name).default, eager or compute

    def call(lead: Tensor, *others: Any) -> Any:
        if torch.compiler.is_compiling() or type(lead) is not Tensor or torch._C._len_torch_dispatch_stack():
            return op(lead, *others)
        return shortcut(lead, *others)

    return call


def register_differentiable(
    name: str, signature: str, compute: Callable, shapes: Callable, save: Callable, differentiate: Callable
) -> Callable:
    """Like `register`, with one autograd formula for both the op and its shortcut."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        outputs = compute(*inputs)
        save(ctx, inputs, outputs)
        return outputs

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    call = register(name, signature, compute, shapes, eager=function.apply)
    torch.library.register_autograd(f"{NAMESPACE}::{name}", differentiate, setup_context=save, lib=_library)
    return call


def needs_reference() -> bool:
    """True under export, whose result should not depend on this package, and under torch.func or forward mode.

    A registered op would drop forward-mode tangents without a word.
    """
    # Not is_exporting(), which torch 2.11 takes for true under torch.compile as well.
    if getattr(torch.compiler, "_is_exporting_flag", False):
        return True
    if torch.compiler.is_compiling():
        return False
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
