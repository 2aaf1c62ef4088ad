"""The small network that `adapt` may train as a teacher."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from trainer.models.spec import ModelSpec
from trainer.models.timm_backbone import Timm

NAME = "resnet18.tv_in1k"
_MARGIN = 1 / 8


class Symmetry(NamedTuple):
    """The mirroring and the turns that leave an image's class as it is."""

    mirrors: bool = False
    turns: int = 1
    """1, 2 or 4 to a full circle."""

    def copies(self, pixels: Tensor) -> list[Tensor]:
        """At most four of the ways in which these images may lie."""
        turned = [pixels.rot90(4 // self.turns * turn, (2, 3)) for turn in range(self.turns)]
        return turned + [copy.flip(3) for copy in turned] * (self.mirrors and self.turns < 4)


class TeacherNetwork(Timm):
    """ResNet-18 without its last stage, which knows ImageNet's objects, and with its first frozen: twice as quick."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.net.layer4, self.width = nn.Identity(), self.net.layer3[-1].bn2.num_features
        for layer in (self.net.conv1, self.net.bn1, self.net.layer1):
            layer.requires_grad_(False)
        self.symmetry: Symmetry | None = None

    def features(self, normalised: Tensor) -> Tensor:
        """In evaluation, the mean over the ways in which an image may lie, every other one magnified as in training."""
        if self.training or self.symmetry is None:
            return self.net(normalised)
        copies = self.symmetry.copies(normalised)
        copies = [_magnified(copy) if number % 2 else copy for number, copy in enumerate(copies)]
        return torch.stack([self.net(copy) for copy in copies]).mean(0)

    def description(self) -> list[Any]:
        return [self.name, self.symmetry, _MARGIN]

    @torch.no_grad()
    def settle_on(self, pixels: Tensor) -> None:
        """Batch norm takes its statistics from these images."""
        if self.symmetry and len(self.symmetry.copies(pixels[:1])) > 1:
            pixels = torch.where(torch.arange(len(pixels)).view(-1, 1, 1, 1) % 2 == 1, _magnified(pixels), pixels)
        with self._fresh_statistics():
            for batch in pixels.tensor_split(-(-len(pixels) // 128)):
                self.train().pooled(batch.to(self.mean.device, memory_format=torch.channels_last))
        self.eval()

    @contextlib.contextmanager
    def _fresh_statistics(self) -> Iterator[None]:
        momenta = {layer: layer.momentum for layer in self.modules() if isinstance(layer, _BatchNorm)}
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None  # a plain mean over the batches
        yield
        for layer, momentum in momenta.items():
            layer.momentum = momentum


def _magnified(pixels: Tensor) -> Tensor:
    margin = round(pixels.shape[2] * _MARGIN)
    return F.interpolate(pixels[:, :, margin:-margin, margin:-margin], pixels.shape[2:], mode="bilinear")
