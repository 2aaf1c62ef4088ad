"""Lets `compile` trace its graphs and run them as they are, since generating code for a CPU takes minutes."""

import torch


def compile_with(backend, function=None, options=None, real=torch.compile, **others):
    return real(function, backend=backend, options=options if backend == "inductor" else None, **others)
