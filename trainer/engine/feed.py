"""Joins what a method asks for with the data that the user gave."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from data_shards import Batch, ImageSet, Stream, View, choose_loader, eval_batches, train_batches
from data_shards.errors import some_of
from data_shards.order import step_positions
from trainer.adaptation.appearance import colour_concepts
from trainer.collectives import from_first_rank, gather_rows
from trainer.config import Config, ViewSection
from trainer.data.splits import Splits
from trainer.distributed.launch import Launch
from trainer.engine.stepper import AUTOCAST_TYPES
from trainer.errors import InputError
from trainer.features.computing import EnlargedView
from trainer.features.table import FeaturePass, FeatureTable
from trainer.methods.base import Method, Need, Step, StreamName
from trainer.models.backbones import Backbone
from trainer.models.batch_norm import share_statistics
from trainer.models.compiling import expected_rate
from trainer.words.concepts import label_with_words, score_with_words
from trainer.words.reader import Reader

_log = logging.getLogger(__name__)
_TRUE_COLOURS: dict[str, Any] = {"jitter": 0, "greyscale": 0, "convolve": 0}
_MISSING = {
    "target": "unlabelled target images. Give them with --data.target",
    "labelled": "a few labelled target images. Set --data.shots, or give a list with --data.labelled",
}


class Feed:
    def __init__(
        self,
        config: Config,
        splits: Splits,
        needs: Mapping[StreamName, Need],
        launch: Launch,
        method: Method | None = None,
    ) -> None:
        """A GPU's loader suits the `method`, and a static one gets its views in the type that it computes in."""
        self.config, self.launch = config, launch
        halved = method is not None and method.static_step and launch.device.type == "cuda"
        self.dtype = (halved and AUTOCAST_TYPES[launch.precision]) or torch.float32
        self.size = int(config.data.image_size)
        self.eval_view = config.views.eval.at(self.size)
        self.features: FeatureTable | None = None
        self.peeked = np.zeros(2)
        """The images that `peek` has computed, and their seconds."""
        self._sets = available = {name: images for name, images in splits.sets().items() if len(images)}
        self._word_concepts = splits.word_concepts
        if splits.labelled is not None and "labelled" not in needs:
            raise InputError(
                f"{config.method} uses no labelled target images. Set --data.shots 0 and leave data.labelled out."
            )
        self.streams: dict[str, Stream] = {}
        coloured = colour_concepts(splits.source) if any(need.true_colours for need in needs.values()) else []
        if coloured:
            _log.info("The views keep their hues, since these concepts are of colour: %s.", some_of(coloured))
        for name, need in needs.items():
            if name in available:
                views = {view: self._view(name, view) for view in need.views}
                if coloured and need.true_colours:
                    views = {key: dataclasses.replace(view, **_TRUE_COLOURS) for key, view in views.items()}
                balanced = config.data.balanced and name != "target"
                self.streams[name] = Stream(available[name], config.batch_size, views, need.random_draws, balanced)
            elif not need.optional:
                raise InputError(f"{config.method} needs {_MISSING[name]}.")
        if splits.target is not None and self.streams.keys() == {"source"}:
            hint = " Give it a few labelled ones with --data.shots or --data.labelled." if "labelled" in needs else ""
            _log.warning("%s will not adapt: it learns nothing from unlabelled target images.%s", config.method, hint)
        if any("strong" in need.views for need in needs.values()) and config.views.strong == ViewSection():
            _log.warning("%s learns from strongly augmented views, and views.strong augments nothing.", config.method)
        wanted = self._images_per_second(method) if method and launch.device.type == "cuda" else math.inf
        self.loader = choose_loader(config.loader, available.values(), self.size, launch.device, wanted)
        self.reader = Reader(config.text_model, self._feature_pass())

    def _images_per_second(self, method: Method) -> float:
        views = method.backbone_images(self.batch_sizes) / max(1, sum(self.batch_sizes.values()))
        return expected_rate(method.model.first_backbone(), self.size, passes=max(1, 3 * views))

    def _view(self, stream: str, name: str) -> View:
        views = self.config.views
        if name == "train":
            return (views.train if stream == "source" else views.target or views.train).at(self.size)
        return {"strong": views.strong, "strong2": views.strong}[name].at(self.size)

    @property
    def images(self) -> dict[str, ImageSet]:
        return {name: stream.images for name, stream in self.streams.items()}

    @property
    def batch_sizes(self) -> dict[str, int]:
        return {name: stream.batch_size for name, stream in self.streams.items()}

    def expect_features(self, backbone: Backbone) -> None:
        """Until `use_features`, images that are decoded for the text model go through this backbone too."""
        self.reader.how = dataclasses.replace(self.reader.how, companion=(backbone, self.eval_view))

    def peek(self, backbone: Backbone, images: ImageSet) -> Tensor:
        """These images' features ahead of `use_features`, which then finds them in the store. All ranks call it."""
        table = FeatureTable(backbone, self.eval_view, [images], self._feature_pass())
        self.peeked += np.array([table.computed, table.seconds])
        return table.of(images)

    def shrunk(self, backbone: Backbone, images: ImageSet, pixels: int) -> Callable[[ImageSet], Tensor]:
        """See `Given.shrunk`. All ranks call it."""
        view = EnlargedView(**dataclasses.asdict(self.config.views.eval.at(pixels)), enlarged=self.size)
        how = dataclasses.replace(self._feature_pass(), title=f"backbone at {pixels} pixels")
        return FeatureTable(backbone, view, [images], how).of

    def use_features(self, backbone: Backbone) -> FeatureTable:
        """From now on every view holds the stored features of the evaluation view. All ranks call it."""
        how = self.reader.how = self._feature_pass()
        self.loader, self.features = how.loader, FeatureTable(backbone, self.eval_view, self._sets.values(), how)
        return self.features

    def _feature_pass(self) -> FeaturePass:
        config, launch = self.config, self.launch
        # Each image is decoded only once, so keeping it gains nothing.
        loader = "workers" if config.loader == "auto" and self.loader == "memory" else self.loader
        precision = "auto" if config.precision == "auto" and launch.precision == "fp32" else launch.precision
        return FeaturePass(launch.device, precision, loader, config.workers, across_ranks=True, compile=config.compile)

    def use_words(self, soft: bool) -> dict[str, Any]:
        """From now on the labelled streams carry the text model's concept labels. All ranks call it."""
        sets = {name: images for name, images in self.images.items() if name != "target"}
        if not self._word_concepts or "source" not in sets:
            return {}
        labelled, warnings = label_with_words(ImageSet.joined([*sets.values()]), self._word_concepts, self.reader)
        concepts = from_first_rank(labelled.concepts if soft else labelled.concepts.round().astype(np.int8))
        for name, own in zip(sets, np.split(concepts, np.cumsum([*map(len, sets.values())])), strict=False):
            images = dataclasses.replace(sets[name], concepts=own)
            self.streams[name] = dataclasses.replace(self.streams[name], images=images)
        return {"words": {"text_model": self.reader.name, "seconds": self.reader.seconds, "warnings": warnings}}

    def phrases(self, images: ImageSet) -> np.ndarray:
        """See `Given.phrases`. All ranks call it."""
        return from_first_rank(score_with_words(images, self._sets["source"], self._word_concepts, self.reader))

    def batches(self, start_step: int) -> Generator[dict[str, Batch], None, None]:
        if self.features is None:
            return self._batches(self.streams, start_step)
        return self._feature_batches(self.features, start_step)

    def _feature_batches(self, table: FeatureTable, start_step: int) -> Generator[dict[str, Batch], None, None]:
        config, launch = self.config, self.launch
        rows = {name: table.rows_of(images) for name, images in self.images.items()}
        blind = {name: dataclasses.replace(stream, views={}) for name, stream in self.streams.items()}
        with contextlib.closing(self._batches(blind, start_step)) as steps:
            for step, batches in enumerate(steps, start_step):
                positions = step_positions(step, config.batch_size, launch.rank, launch.world_size)
                for name, stream in self.streams.items():
                    features = table.take(rows[name][stream.rows_at(positions, config.seed, name)])
                    batches[name].views.update(dict.fromkeys(stream.views, features))
                yield batches

    def pass_over(self, images: ImageSet, view: View, across_ranks: bool = True) -> Iterator[Batch]:
        """This rank's batches of one pass, or else all of them, with the view named "eval"."""
        config, launch = self.config, self.launch
        if self.features is not None:
            return self.features.batches(images, config.eval_batch_size, across_ranks)
        return eval_batches(
            images,
            view,
            config.eval_batch_size,
            loader=self.loader,
            rank=launch.rank if across_ranks else 0,
            world_size=launch.world_size if across_ranks else 1,
            device=launch.device,
            workers=config.workers,
        )

    def _batches(self, streams: Mapping[str, Stream], start_step: int) -> Generator[dict[str, Batch], None, None]:
        return train_batches(
            streams,
            loader=self.loader,
            seed=self.config.seed,
            start_step=start_step,
            rank=self.launch.rank,
            world_size=self.launch.world_size,
            device=self.launch.device,
            workers=self.config.workers,
            dtype=self.dtype,
        )

    def global_labels(self, step: int, stream: str) -> np.ndarray:
        own, positions = self.streams[stream], step_positions(step, self.config.batch_size)
        return own.images.labels[own.rows_at(positions, self.config.seed, stream)]

    def step(self, index: int, method: nn.Module) -> Step:
        """What `method` may know of a step and ask of the data."""
        labels, sweep = functools.partial(self.global_labels, index), functools.partial(self._sweep, method)
        return Step(index, self.config.steps, labels, sweep)

    def _sweep(
        self,
        method: nn.Module,
        stream: str,
        read: Callable[[Tensor], Tensor],
        rows: np.ndarray | None = None,
        view: str = "eval",
    ) -> Tensor:
        images = self.streams[stream].images
        drawn = self.eval_view if view == "eval" else self._view(stream, view)
        batches = self.pass_over(images if rows is None else images.subset(rows), drawn)
        share_statistics(method)
        method.eval()
        places, values = [], []
        for batch in batches:
            places.append(gather_rows(torch.where(batch.valid, batch.index, -1)))
            values.append(gather_rows(read(batch.views["eval"]).float()))
        method.train()
        ordered = torch.cat(places).sort()
        return torch.cat(values)[ordered.indices[ordered.values >= 0]]
