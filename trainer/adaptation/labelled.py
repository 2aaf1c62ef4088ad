"""The labelled images of a run as rows of features: the source, or the memory of it, and the shots."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import Kinds, find_kinds, some_of_each
from trainer.adaptation.source_memory import SourceMemory, moments
from trainer.adaptation.statistics import class_sums

_MOST_SHOTS = 2048
"""Every block of the target is labelled beside about so many."""
Features = Callable[[ImageSet], Tensor]
"""The stored features [N, D] of any of a run's images, on the device."""


class Labelled(NamedTuple):
    """Rows have the length 1, and their labels are kinds."""

    kinds: Kinds
    """`of_images` are those of `ids`."""
    ids: np.ndarray
    """The hashes of all labelled images, the target's first."""
    source: Tensor
    """A sample of it, or rows drawn from the memory of it."""
    source_kinds: Tensor
    shots: ImageSet | None
    shot_rows: Tensor
    shot_kinds: Tensor
    widths: Sequence[int]
    """Of the features' parts."""

    @property
    def all_kinds(self) -> tuple[Tensor, Tensor]:
        return self.source_kinds, self.shot_kinds

    def memory(self) -> SourceMemory:
        """As yet without groups and meanings."""
        rows, kinds = torch.cat([self.source, self.shot_rows]), torch.cat(self.all_kinds)
        described = moments(rows, kinds, len(self.kinds.classes), self.widths, self.ids)
        classes, concepts = map(torch.from_numpy, (self.kinds.classes, self.kinds.concepts))
        return SourceMemory(*described, classes, concepts, torch.empty(0), torch.empty(0))


def read_labelled(
    images: Mapping[str, ImageSet], features: Features, widths: Sequence[int], memory: SourceMemory | None = None
) -> Labelled:
    """`images` may hold `labelled` and `target` ones, and holds the `source` unless there is a `memory` of it."""
    if "source" in images:
        source = images["source"]
        kinds, classes, concepts = find_kinds(source.labels, source.concepts)
        sample, ids = some_of_each(kinds, source.content_ids), source.content_ids
        rows, labels = F.normalize(features(source.subset(sample)), dim=1), torch.from_numpy(kinds[sample])
    else:
        assert memory is not None
        classes, concepts, (rows, labels) = memory.classes.numpy(), memory.concepts.numpy(), memory.recall()
        rows, kinds, ids = rows.to(features(images["target"].subset([0]))), np.array([-1]), np.zeros(1, "u8")
    labels, shots = labels.to(rows.device), images.get("labelled")
    shot_rows, shot_kinds = rows[:0], labels[:0]
    if shots is not None:
        new = np.setdiff1d(shots.labels, classes)  # classes that the source lacks
        classes, concepts = np.append(classes, new), np.pad(concepts, ((0, len(new)), (0, 0)), constant_values=-1)
        centre = rows.mean(0)
        every = F.normalize(features(shots), dim=1)
        own = nearest_kinds(every - centre, shots.labels, class_sums(rows - centre, labels, len(classes)), classes)
        ids, kinds = np.concatenate([shots.content_ids, ids]), np.concatenate([own.cpu().numpy(), kinds])
        sample = some_of_each(own.cpu().numpy(), shots.content_ids, _MOST_SHOTS, 4)
        shots, shot_rows, shot_kinds = shots.subset(sample), every[sample], own[sample]
    return Labelled(Kinds(kinds, classes, concepts), ids, rows, labels, shots, shot_rows, shot_kinds, widths)


def nearest_kinds(rows: Tensor, labels: np.ndarray, sums: Tensor, classes: np.ndarray) -> Tensor:
    """For each row, the kind of its own class whose mean it points to."""
    of_another_class = torch.from_numpy(labels[:, None] != classes).to(rows.device)
    return (rows @ F.normalize(sums, dim=1).T).masked_fill(of_another_class, -torch.inf).argmax(1)
