"""Paper 2's prototype bank (equation 5): each class's mean concepts over a few fixed anchor images."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_shards import ImageSet, View, eval_pixels
from trainer.collectives import rank, sum_over_ranks, world_size
from trainer.models.batch_norm import share_statistics

_log = logging.getLogger(__name__)
_CHUNK = {"cpu": 48, "cuda": 384}
# Every number of anchors needs its own tuning by cuDNN and its own CUDA graph, so there are few of them.
_ROUND_UP_TO = {"cpu": 8, "cuda": 32}


class AnchorBank(nn.Module):
    """Anchor i lives, decoded, on rank i modulo the world size."""

    prototypes: Tensor

    def __init__(self, classes: int, width: int, stored: bool = True) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(classes, width), persistent=stored)

    def choose_anchors(
        self, domains: dict[str, tuple[ImageSet, int, float]], view: View, seed: int, warn: bool = True
    ) -> dict[str, dict[str, Any]]:
        """`domains` gives each one's images, anchors per class and share of the mean. Returns the classes that
        have too few images, with how many they have. Where one domain has none, the other gets its share."""
        classes = len(self.prototypes)
        self.anchors: list[tuple[ImageSet, int]] = []
        labels, weights, short = [], [], {}
        random = np.random.RandomState(seed)
        for domain, (images, wanted, share) in domains.items():
            order = random.permutation(len(images))
            drawn = [order[images.labels[order] == label][:wanted] for label in range(classes)]
            for label, rows in enumerate(drawn):
                self.anchors += [(images, int(row)) for row in rows]
                labels += [label] * len(rows)
                # The floor lets a domain with the share 0 stand in where the other has no image.
                weights += [max(share, 1e-12) / len(rows) for _ in rows]
            counts = zip(images.class_names, map(len, drawn), strict=True)
            if few := {name: count for name, count in counts if count < wanted}:
                short[domain] = few
                listed = ", ".join(f"{name} ({count})" for name, count in few.items())
                if warn:
                    _log.warning("Prototypes: these classes have fewer than %d %s anchors: %s", wanted, domain, listed)
        self.labels = np.array(labels)
        self.weights = np.array(weights) / np.bincount(self.labels, weights, classes)[self.labels]
        # A rank without an anchor still makes its calls, on the first one, with the weight 0.
        mine = self.anchors[rank() :: world_size()] or self.anchors[:1]
        pixels = torch.cat([(eval_pixels([images.image(row)], view) * 255).round().byte() for images, row in mine])
        self.pixels = pixels.permute(0, 2, 3, 1).contiguous().to(self.prototypes.device)
        return short

    def refresh(self, network: nn.Module, classes: np.ndarray) -> None:
        """Recompute the prototypes of these distinct classes. All ranks call it with the same ones."""
        self.follow(network, self.plan(classes))

    def plan(self, classes: np.ndarray) -> dict[str, np.ndarray]:
        """The host's half of `refresh`: this rank's anchors, padded to a length that all ranks share."""
        wanted = np.flatnonzero(np.isin(self.labels, classes))
        if not len(wanted):
            return {}
        mine = wanted[wanted % world_size() == rank()]
        longest, multiple = np.bincount(wanted % world_size()).max(), _ROUND_UP_TO[self.prototypes.device.type]
        padded = min(-(-longest // multiple) * multiple, -(-len(self.labels) // world_size()))
        anchors = np.zeros((3, padded))
        anchors[:, : len(mine)] = mine // world_size(), self.labels[mine], self.weights[mine]
        return {"anchors": anchors, "refreshed": np.isin(np.arange(len(self.prototypes)), classes)}

    @torch.no_grad()
    def fresh(self, network: nn.Module) -> Tensor:
        """Every class's prototype as `network` gives it now. The bank stays as it is."""
        return self._means(network, self.plan(np.arange(len(self.prototypes)))["anchors"])

    @torch.no_grad()
    def follow(self, network: nn.Module, plan: Mapping[str, np.ndarray | Tensor]) -> None:
        """The device's half of `refresh`."""
        if "anchors" in plan:
            means = self._means(network, plan["anchors"])
            refreshed = torch.as_tensor(plan["refreshed"], dtype=means.dtype, device=means.device)
            torch.where(refreshed[:, None] > 0, means, self.prototypes, out=self.prototypes)

    def _means(self, network: nn.Module, anchors: np.ndarray | Tensor) -> Tensor:
        device, kind = self.prototypes.device, self.prototypes.dtype
        rows, labels, weights = torch.as_tensor(anchors, dtype=kind, device=device)
        share_statistics(network)
        was_training = network.training
        network.eval()
        chunks = rows.long().split(_CHUNK[device.type])
        concepts = torch.cat([network(self.pixels[chunk].permute(0, 3, 1, 2).to(kind) / 255) for chunk in chunks])
        network.train(was_training)
        with torch.autocast(device.type, enabled=False):
            shares = (labels == torch.arange(len(self.prototypes), device=device)[:, None]) * weights
            return sum_over_ranks(shares @ concepts.to(kind))


def prototype_distance(concepts: Tensor, prototypes: Tensor) -> float:
    """Table 7's measure: the mean distance between rows that are first scaled to the length 1, so 0 to 2."""
    return float((F.normalize(concepts.double(), dim=1) - F.normalize(prototypes.double(), dim=1)).norm(dim=1).mean())
