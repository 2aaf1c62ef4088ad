"""Image classifiers that explain themselves through concepts and adapt to a new domain."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.explain.predictor import Predictor

__all__ = ["load"]


def load(run_dir: str | os.PathLike[str], device: str | None = None) -> Predictor:
    """Open the model of a run folder, or a model folder itself. The default device is a GPU if there is one."""
    # Imported here so that `conceptshift --help` does not wait for torch.
    from trainer.explain.predictor import Predictor

    return Predictor.open(run_dir, device)
