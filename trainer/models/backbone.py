"""What every backbone offers: pixels in 0..1 to a feature vector."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.inner_features import InnerFeatures, blocks_of
from trainer.models.regions import RegionFinder, Regions
from trainer.models.spec import ModelSpec
from trainer.models.whitening import Whitening


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, net: nn.Module, width: int, statistics: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.net, self.width = net, width
        self.pretrained = spec.network.pretrained
        self.published_weights: str | None = None
        """Their full name, where the backbone's own name leaves a choice."""
        self.instance_norm = spec.network.instance_norm
        self.whitening: Whitening | None = None
        self.inner: InnerFeatures | None = None
        self.finder: RegionFinder | None = None
        self.regions_width = self.region_width = 0
        """Of all regions as they are stored, and of one's features."""
        self._part_widths: tuple[int, ...] = ()
        for name, own, chosen in zip(("mean", "std"), statistics, (spec.network.mean, spec.network.std), strict=True):
            self.register_buffer(name, torch.tensor(own if chosen is None else [chosen] * 3).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Takes pixels [B, 3, S, S], or what `pooled` has made of them earlier."""
        features = self.stored(images)[:, : self.width] if self.finder else self.stored(images)
        return features if self.whitening is None else self.whitening(features)

    def stored(self, images: Tensor) -> Tensor:
        return images if images.ndim == 2 else self.pooled(images)

    def pooled(self, images: Tensor) -> Tensor:
        """[B, width + regions_width]"""
        features = self.features(self._normalise(images))
        features = features if self.inner is None else torch.cat(self.inner(features), 1)
        return features if self.finder is None else torch.cat([features, self.finder()[0]], 1)

    def regions(self, images: Tensor) -> Regions:
        """Takes what `forward` takes."""
        return Regions.unpacked(self.stored(images)[:, self.width :])

    def regions_and_shares(self, pixels: Tensor) -> tuple[Regions, Tensor]:
        """Also each patch's share in each region, [B, regions, rows, columns]."""
        assert self.finder is not None
        self.features(self._normalise(pixels))
        packed, shares = self.finder()
        return Regions.unpacked(packed), shares

    @property
    def part_widths(self) -> tuple[int, ...]:
        """Of the parts that `pooled` sets side by side. The network's own features come first."""
        return self._part_widths or (self.width,)

    @torch.no_grad()
    def add_inner_features(self, spec: ModelSpec) -> None:
        """A network without named blocks, such as a built-in one, stays as it is."""
        self.check_image_size(spec)
        if len(blocks := blocks_of(self.net)) > 1:
            self.inner = InnerFeatures(blocks)
            parts = self.inner(self.eval().features(torch.zeros(1, 3, spec.image_size, spec.image_size)))
            self._part_widths = tuple(part.shape[1] for part in parts)
            self.train().width = sum(self._part_widths)

    @torch.no_grad()
    def add_regions(self, spec: ModelSpec) -> None:
        """A network whose patches cannot be found stays as it is."""
        self.check_image_size(spec)
        if blocks := blocks_of(self.net) or [self.net] * isinstance(self.net, nn.Sequential):
            self.finder = RegionFinder(blocks[-1])
            packed = self.eval().pooled(torch.zeros(1, 3, spec.image_size, spec.image_size))[:, self.width :]
            self.train().regions_width, self.region_width = packed.shape[1], Regions.unpacked(packed).features.shape[2]

    def feature_map(self, images: Tensor) -> Tensor:
        """[B, C, rows, columns]: the features before they are pooled."""
        unpooled = self._unpooled(self._normalise(images))
        if unpooled.ndim == 4:
            return unpooled
        side = math.isqrt(unpooled.shape[1])  # class and register tokens come first
        return unpooled[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))

    def _normalise(self, images: Tensor) -> Tensor:
        if self.instance_norm:
            centred = images - images.mean((2, 3), keepdim=True, dtype=self.mean.dtype)
            return centred * (centred.square().mean((2, 3), keepdim=True) + 1e-4).rsqrt()
        return (images - self.mean) / self.std

    def _unpooled(self, normalised: Tensor) -> Tensor:
        """A map [B, C, rows, columns], or tokens [B, N, C]."""
        raise NotImplementedError

    def features(self, normalised: Tensor) -> Tensor:
        return self.net(normalised)

    @torch.no_grad()
    def check_image_size(self, spec: ModelSpec) -> int:
        """Returns the width of the features."""
        try:
            return self.eval()(torch.zeros(1, 3, spec.image_size, spec.image_size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _wrong_size(spec, error) from error
        finally:
            self.train()

    def layers(self) -> list[list[nn.Parameter]]:
        """The parameters by depth, lowest first."""
        raise NotImplementedError

    def checkpoint_activations(self) -> None:
        raise NotImplementedError

    def architecture(self) -> dict[str, Any] | None:
        """See `ModelSpec.architecture`."""
        return None

    def description(self) -> list[Any]:
        """All that decides the features, beside the weights."""
        return [self.instance_norm, [type(module).__name__ for module in self.net.modules()]]


def _wrong_size(spec: ModelSpec, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(
        f"data.image_size: {spec.backbone} cannot take {spec.image_size} pixels ({cause}). Try a larger size."
    )


def unavailable(spec: ModelSpec, error: Exception, mend: str) -> InputError:
    cause = str(error).strip().partition("\n")[0][:300]
    return InputError(
        f"backbone: {spec.backbone} could not be loaded ({cause}). {mend} "
        "--network.pretrained false starts from random weights."
    )
