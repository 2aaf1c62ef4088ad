"""Puts images and phrases into a vision-language model's common space, through the feature store."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet, View
from trainer.collectives import from_first_rank, rank
from trainer.config import Network
from trainer.errors import InputError
from trainer.features.store import embed_texts
from trainer.features.table import FeaturePass, FeatureTable
from trainer.models.backbones import Backbone, build_backbone
from trainer.models.spec import ModelSpec
from trainer.models.text_encoder import TextEncoder


class Reader:
    """Nothing is loaded until it is needed. If `how` is across ranks, all make the same calls and get the same."""

    def __init__(self, name: str, how: FeaturePass | None = None) -> None:
        self.name, self.how = name, how or FeaturePass(torch.device("cpu"))
        self.computed, self.seconds = 0, 0.0
        """The images that were not in the store, and the time that they took."""
        self._ahead: FeatureTable | None = None

    @functools.cached_property
    def encoder(self) -> TextEncoder:
        return TextEncoder(self.name)

    @functools.cached_property
    def _backbone(self) -> Backbone:
        spec = ModelSpec(self.name, self.encoder.image_size, (), (), (), Network(pooling="published"), frozen=True)
        with torch.random.fork_rng(devices=[]):
            return build_backbone(spec).requires_grad_(False)

    @property
    def scale(self) -> float:
        return self.encoder.scale

    def problem(self) -> str | None:
        """Why the model cannot be had, if it cannot."""
        cause = None
        try:
            _ = self.encoder
        except InputError as error:
            cause = str(error)
        return from_first_rank(cause) if self.how.across_ranks else cause

    def check_lengths(self, phrases: Mapping[int, str], templates: Sequence[str], origin: str) -> None:
        """`phrases` are by line. The model would silently read only the start of a long one."""
        encoder = self.encoder
        for number, phrase in phrases.items():
            over = max(len(encoder.tokens(template.replace("{}", phrase))) for template in templates) - encoder.longest
            if over > 0:
                raise InputError(
                    f"{origin}, line {number}: {phrase[:60]!r}... is too long for {self.name}, by {over} of its "
                    f"{encoder.longest} tokens. Shorten it to a few words."
                )

    def read_ahead(self, images: ImageSet) -> None:
        """One pass for a large set, of which `images` will be asked for a block at a time."""
        self._ahead = self._table(images)

    @torch.no_grad()
    def images(self, images: ImageSet) -> Tensor:
        """[N, E] of length 1, on the host."""
        known = self._ahead.has(images) if self._ahead else np.zeros(len(images), bool)
        features = torch.empty(len(images), self._backbone.width)
        if self._ahead and known.any():
            features[known] = self._ahead.of(images.subset(known)).cpu()
        if len(others := images.subset(~known)):
            features[~known] = self._table(others).of(others).cpu()
        return F.normalize(self.encoder.image_projection(features), dim=1)

    def _table(self, images: ImageSet) -> FeatureTable:
        view = View(size=self.encoder.image_size, squash=not self.encoder.is_clip)  # as each was trained
        how = dataclasses.replace(self.how, title="text model")
        table = FeatureTable(self._backbone.to(how.device), view, [images], how)
        self._backbone.cpu()
        self.computed, self.seconds = self.computed + table.computed, self.seconds + table.seconds
        return table

    @torch.no_grad()
    def texts(self, phrases: Sequence[str], templates: Sequence[str]) -> Tensor:
        """[phrases, templates, E] of length 1, on the host. A phrase takes the place of a template's {}."""
        texts, values = [template.replace("{}", phrase) for phrase in phrases for template in templates], None
        if not self.how.across_ranks or rank() == 0:
            values = embed_texts(self.encoder.to(self.how.device), texts)
            self.encoder.cpu()
        values = from_first_rank(values) if self.how.across_ranks else values
        assert values is not None
        return values.unflatten(0, (len(phrases), len(templates)))
