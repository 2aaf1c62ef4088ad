"""Image classifiers that explain themselves through concepts and adapt to a new domain.

Each function imports what it needs when it is called, so that `conceptshift --help` does not wait for torch.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError, TrainingError

if TYPE_CHECKING:
    from trainer.estimator import ConceptClassifier
    from trainer.explain.editing import Edit
    from trainer.explain.predictor import Predictor

__all__ = ["ConceptClassifier", "InputError", "TrainingError", "adapt", "edit", "load", "train"]


def __getattr__(name: str) -> Any:
    if name == "ConceptClassifier":
        from trainer.estimator import ConceptClassifier

        return ConceptClassifier
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def load(run_dir: str | os.PathLike[str], device: str | None = None, method: str | type | None = None) -> Predictor:
    """Open a run folder, a model folder, or `hf:OWNER/NAME[@REVISION]` on the Hugging Face Hub.

    The default device is a GPU if there is one. A run of your own method needs that `method` again, as a class or
    as `package.module:Class`.
    """
    from trainer.explain.predictor import Predictor
    from trainer.methods import name_of

    return Predictor.open(run_dir, device, name_of(method) if method else None)


def train(config: str | os.PathLike[str] | Mapping[str, Any] | None = None, **settings: Any) -> Predictor:
    """Train or resume a run, as `conceptshift train` does, and return it as `load` would.

    `config` is a recipe's name or file, or a mapping of settings. Groups are mappings, as in `optim={"lr": 0.01}`,
    or dotted keys. A mistake raises `InputError`, a failure `TrainingError`, and Ctrl-C `KeyboardInterrupt` once a
    checkpoint is written.
    """
    from trainer.commands.in_python import train_in_this_process

    if isinstance(config, type):
        raise InputError(f"The first argument is a recipe. Give the class as method={config.__name__}.")
    layers = [config if isinstance(config, Mapping) else {"config": config}, settings]
    return train_in_this_process(layers)


def adapt(source: Any, target: Any, **settings: Any) -> Predictor:
    """`conceptshift adapt SOURCE TARGET`, with further settings as for `train`.

    Either may also be a torch or Hugging Face data set, and `target` a list or a batch of images.
    """
    return train({"config": "adapt", "data.source": source, "data.target": target}, **settings)


def edit(run: str | os.PathLike[str] | Predictor, remove: str | Sequence[str], out: str | os.PathLike[str]) -> Edit:
    """`conceptshift edit`: train the new run `out`, which relies neither on these concepts nor on stand-ins for them.

    The result says what changed, and its `model` is the new one.
    """
    from trainer.explain import editing
    from trainer.explain.predictor import Predictor

    model = run if isinstance(run, Predictor) else load(run)
    return editing.edit(model, [remove] if isinstance(remove, str) else remove, out, train)
