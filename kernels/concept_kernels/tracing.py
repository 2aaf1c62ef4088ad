"""Tells when torch needs to see ordinary operations in place of a registered op."""

import torch
from torch.autograd import forward_ad


def needs_reference() -> bool:
    """True under export, which should not depend on this package, and under torch.func or forward-mode autograd.

    A registered op would drop forward-mode tangents without a word.
    """
    if torch.compiler.is_exporting():
        return True
    if torch.compiler.is_compiling():
        return False
    return torch.jit.is_tracing() or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
