"""Finished runs as arrays, for the benchmarks of the verdict and of audits."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

import trainer
from benchmarks.suite_tasks import FOLDERS
from data_shards import ImageSet
from data_shards.storage import cache_folder
from trainer.adaptation.kinds import fair_sample, sample_size, some_of_each
from trainer.data.splits import open_splits
from trainer.evaluation.looks import Look, look
from trainer.storage.checkpoint_files import WEIGHTS, checkpoints_in
from trainer.storage.model import read_description
from trainer.storage.run_folder import stored_config

KINDS = ("photos", "far", "digits")
_MOST_TESTED = 2000
_ARRAYS = ("logits", "labels", "features")
_DIGITS = {
    "unified": {"mnist-usps": 400, "mnist-mnistm": 400, "svhn-mnist": 400, "usps-svhn": 300},
    "source_target": {"mnist-mnistm": 300, "svhn-mnist": 400, "usps-mnist": 300, "mnist-usps": 300},
    "dann": {"mnist-mnistm": 300, "usps-mnist": 300},
}
"""Steps, by method and task."""


@dataclasses.dataclass
class Finished:
    """The tensors are what the run's own review saw. The arrays are of its test images."""

    task: str
    variant: str
    is_frozen: bool
    widths: list[int]
    source: Tensor
    source_labels: Tensor
    source_logits: Tensor
    target: Tensor
    target_logits: Tensor
    known: Tensor
    """The labels that trained the model, or -1."""
    teachers: dict[str, tuple[Tensor, Tensor]]
    logits: np.ndarray
    """Without the run's temperature."""
    labels: np.ndarray
    features: np.ndarray

    @property
    def data_set(self) -> str:
        """Runs of one data set are never fitted to and scored at once."""
        folder = FOLDERS.get(self.task.partition(" ")[0])
        return folder.split("/")[-2] if folder else "digits"

    @property
    def kind(self) -> str:
        folder = FOLDERS.get(self.task.partition(" ")[0])
        return "digits" if not folder else "far" if folder.startswith("far/") else "photos"

    def title(self) -> dict[str, Any]:
        accuracy = float((self.logits.argmax(1) == self.labels).mean())
        return {name: getattr(self, name) for name in ("kind", "data_set", "task", "variant")} | {"accuracy": accuracy}


def train_digits(folder: Path, root: Path) -> None:
    for method, tasks in _DIGITS.items():
        for task, steps in tasks.items():
            if not ((run := folder / f"{task}-{method}" / "run") / "metrics.json").exists():
                own = {
                    "task": task.replace("-", "_") + "_cpu" * (method == "unified"),
                    "data.root": str(root.absolute()),
                }
                own |= {} if method == "unified" else {"config": "comparison", "data.shots": "0"}
                trainer.train(own, method=method, steps=steps, eval_every=10**6, run_dir=run)


def finished_runs(folders: Sequence[Path]) -> Iterator[Finished]:
    """From folders of runs that are named SOURCE-TARGET-VARIANT..., as `benchmarks.suite --runs` leaves them."""
    for place in (own for folder in folders for own in sorted(folder.iterdir())):
        if (
            ((run := place / "run") / "metrics.json").is_file()
            and (config := stored_config(run))
            and config.data.target
        ):
            file = cache_folder() / "finished" / f"{place.name}-{read_description(run / 'model').weights_sha256}.pt"
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                torch.save(_read(run, *place.name.split("-")[:3]), file)
            stored = torch.load(file)
            yield Finished(
                *(
                    stored[own.name].numpy() if own.name in _ARRAYS else stored[own.name]
                    for own in dataclasses.fields(Finished)
                )
            )


def _read(run: Path, source_name: str, target_name: str, variant: str) -> dict[str, Any]:
    """The fields of `Finished`, with tensors for its arrays."""
    model, config = trainer.load(run, "cpu"), stored_config(run)
    assert config is not None
    splits, size = open_splits(config.data, needs_concept_labels=False), sample_size(len(model.class_names))
    assert splits.target is not None and splits.test is not None
    source = splits.source.subset(some_of_each(splits.source.labels, splits.source.content_ids, size, 10))
    target, test = fair_sample(splits.target, size), fair_sample(splits.test, _MOST_TESTED)

    def seen(images: ImageSet) -> Look:
        return look(model.model, (batch.views["eval"] for batch in model.pass_over(images.without_labels())))

    def labels_in(images: ImageSet | None) -> Tensor:
        labels = dict(zip(images.content_ids, images.labels.tolist(), strict=True)) if images else {}
        return torch.tensor([labels.get(own, -1) for own in target.content_ids])

    state, temperature = load_file(checkpoints_in(run / "checkpoints")[-1] / WEIGHTS), model.description.temperature
    taught = [name for name in ("names", "tuned") if f"{name}_features" in state]
    of_source, of_target, of_test = map(seen, (source, target, test))
    return dict(  # noqa: C408
        task=f"{source_name} to {target_name}",
        variant=variant + ", names" * ("names" in taught),
        is_frozen=model.description.stored_features,
        widths=list(model.model.first_backbone().part_widths),
        source=of_source.unit,
        source_logits=of_source.logits * temperature,
        source_labels=torch.tensor(source.labels),
        target=of_target.unit,
        target_logits=of_target.logits * temperature,
        known=labels_in(splits.labelled),
        teachers={name: (state[f"{name}_probabilities"], state[f"{name}_features"]) for name in taught},
        logits=of_test.logits.double() * temperature,
        labels=torch.tensor(test.labels),
        features=of_test.unit,
    )
