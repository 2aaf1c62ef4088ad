"""Sums a step's losses on the device, so that only logging waits for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.collectives import gather_rows


class NonFiniteLoss(Exception):
    pass


class Tally:
    def __init__(self) -> None:
        self._sums: Tensor | None = None
        self._finite_steps: Tensor | None = None
        self._steps = 0

    def add(self, values: Tensor) -> None:
        # A sum that has turned non-finite stays so, which makes this count the steps before each term first did.
        if self._sums is None or self._finite_steps is None:  # its own memory, since the caller may reuse `values`
            self._sums, self._finite_steps = torch.zeros_like(values), torch.zeros_like(values)
        self._finite_steps += self._sums.add_(values).abs() < torch.inf
        self._steps += 1

    def read(self, names: Sequence[str], step: int) -> dict[str, float]:
        """The means over the ranks and the steps since the last read. All ranks call it."""
        if self._sums is None or self._finite_steps is None:
            return {}
        sums, finite_steps = gather_rows(torch.stack([self._sums, self._finite_steps])[None]).cpu().unbind(1)
        steps, self._steps, self._sums, self._finite_steps = self._steps, 0, None, None
        losses = {n: int(f) for n, f in zip(names, finite_steps.amin(0), strict=True) if n.startswith("loss/")}
        first = min(losses.values())
        if first < steps:
            terms = [name.removeprefix("loss/") for name, finite in losses.items() if finite == first]
            culprits = " and ".join(terms[:-1] or terms)  # the total is last, and follows any other
            raise NonFiniteLoss(f"The {culprits} loss turned non-finite at step {step - steps + first + 1}.")
        return dict(zip(names, (sums.mean(0) / steps).tolist(), strict=True))
