"""A small network that learns the source in the target's style, to teach `adapt` where frozen features fall short.

It never learns from its own answers on the target, so its mistakes stay apart from those of the frozen features.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_shards import ImageSet, View
from data_shards.view import Colours, RestyledView
from trainer.adaptation.appearance import Appearance, pixels_of
from trainer.adaptation.kinds import fair_sample, some_of_each
from trainer.adaptation.labelling import Hints
from trainer.adaptation.statistics import balancing, ridge_answers
from trainer.collectives import from_first_rank, rank
from trainer.config import Network, Optim
from trainer.errors import InputError
from trainer.methods.base import Batches, Losses, Method, Need, Step, StreamName
from trainer.models.classifier import BlackBox
from trainer.models.spec import ModelSpec
from trainer.models.teacher_network import NAME, Symmetry, TeacherNetwork
from trainer.objectives.supervised import accuracy, at_least_float32, labels_of

BATCH_SIZE = 24
OPTIMISER = Optim(name="adamw", lr=5e-3, backbone_lr_scale=0.2, weight_decay=0.05, warmup_steps=20)
_SIDES, _SMALLEST_SIDE, _FEWEST_IMAGES = (64, 96), 24, 32
_SAMPLE = 256
_SMOOTHING = 0.1
_WEIGHT = 2.0
"""Of its logits beside the probe's, where the frozen features show no clusters at all."""
_HARMLESS, _SMALL_ERROR = 1.25, 0.15
"""A turn keeps the class if it raises a probe's error by less than this factor, or leaves it that small."""


def why_not_tune(images: Mapping[str, ImageSet], policy: str, is_far: bool) -> str | None:
    """It rests on the images alone, never on the time at hand."""
    if policy == "never":
        return "adapt.tune is never"
    if not {"source", "target"} <= images.keys():
        return "that takes the images of both domains"
    source, target = images["source"], images["target"]
    if len(target) < _FEWEST_IMAGES or len(source) < _FEWEST_IMAGES:
        return f"that takes {_FEWEST_IMAGES} images of each domain"
    if policy == "always":
        return None
    if not is_far:
        return "the backbone knows images like the source's"
    if np.median(source.sizes.min(1)) < _SMALLEST_SIDE:
        return "the images are too small to restyle"
    if np.isin(target.content_ids, source.content_ids).all():
        return "the target's images are all the source's"
    return None


class SmallTeacher(Method):
    model: BlackBox

    def __init__(self, source: ImageSet, target: ImageSet, settings: Any) -> None:
        """All ranks make it together, with `adapt`'s settings. It reads no label of `target`."""
        own, wanted = Appearance.of(source), Appearance.of(target)
        side = int(np.clip(min(own.pixels, wanted.pixels), *_SIDES))  # finer detail would be one domain's alone
        network = Network(weights=settings.teacher_weights, mean=0.45, std=0.225)
        super().__init__(ModelSpec(NAME, side, source.class_names, (), (), network), settings)
        self.source = source.subset(np.argsort(source.content_ids, kind="stable"))
        self.target, self.eval_view = fair_sample(target, _SAMPLE), View(side, squash=True)
        chosen = None
        if rank() == 0:
            symmetry = self._harmless_symmetry()
            chosen = symmetry, restyling(own, wanted, symmetry, side)
        self.network.symmetry, self.view = from_first_rank(chosen)  # type: ignore[misc]

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Any) -> BlackBox:
        try:
            network = TeacherNetwork(spec)
        except InputError as error:
            raise InputError(
                f"The teacher network {NAME} could not be loaded ({str(error.__cause__ or error)[:200]}). Fetch its "
                "model.safetensors from huggingface.co/timm and add --adapt.teacher_weights model.safetensors. "
                "--adapt.tune never does without it."
            ) from error
        head = nn.Linear(network.width, spec.classes)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        return BlackBox(network, nn.Identity(), head)

    @property
    def network(self) -> TeacherNetwork:
        assert isinstance(self.model.backbone, TeacherNetwork)
        return self.model.backbone

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need()}

    def forward(self, batches: Batches, step: Step) -> Losses:
        labels, logits = labels_of(batches["source"]), self.model(batches["source"].views["train"]).logits
        loss = F.cross_entropy(at_least_float32(logits), labels, label_smoothing=_SMOOTHING)
        return Losses({"class": loss}, statistics={"source_accuracy": accuracy(logits, labels)})

    def lesson(self, batch_size: int) -> list[Any]:
        """All that decides what it learns, beside its first weights and the seed."""
        steps, view = self.settings.teacher_steps, dataclasses.asdict(self.view)
        return [self.source.fingerprint, view, steps, batch_size, OPTIMISER.model_dump(), _SMOOTHING]

    def facts(self) -> dict[str, Any]:
        mirrors, turns = self.view.flip > 0, self.view.turns
        ways = ["recoloured", "magnified", "blurred", *["mirrored"] * mirrors, *["turned"] * (turns > 1)]
        said = f"A small network teaches too. It learned from the source {', '.join(ways[:-1])} and {ways[-1]}."
        return {
            "used": True,
            "said": said,
            "network": NAME,
            "image_size": self.view.size,
            "mirrors": mirrors,
            "turns": turns,
        }

    def settle(self) -> None:
        self.network.settle_on(pixels_of(self.target, self.eval_view.size))

    @torch.no_grad()
    def hints(self, features: Tensor) -> Hints:
        return Hints(self.model.head(features).softmax(1), features, _WEIGHT, fills_in=True)

    @torch.no_grad()
    def _harmless_symmetry(self) -> Symmetry:
        """Tries each on the untrained network, with a probe that knows only other images, and only as they lie."""
        sample = self.source.subset(some_of_each(self.source.labels, self.source.content_ids, _SAMPLE, 4))
        pixels, labels = pixels_of(sample, _SIDES[0]), torch.tensor(sample.labels)

        def seen(change: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.cat([self.network.eval().pooled(change(batch)) for batch in pixels.split(32)])

        upright = seen(lambda batch: batch)

        def error(rows: Tensor) -> float:
            misses = ridge_answers(upright, labels, self.spec.classes, rows) - F.one_hot(labels, self.spec.classes)
            return float((misses.square().sum(1) * balancing(labels)).mean())

        most = max(_HARMLESS * error(upright), _SMALL_ERROR)
        mirrors, halves, quarters = (
            error(seen(change)) <= most
            for change in (lambda x: x.flip(3), lambda x: x.flip(2, 3), lambda x: x.rot90(1, (2, 3)))
        )
        return Symmetry(mirrors, 1 if not halves else 4 if quarters else 2)


def restyling(own: Appearance, wanted: Appearance, symmetry: Symmetry, side: int) -> RestyledView:
    """Views of the source that reach the target's colours and scale, and well beyond, since both are rough measures.

    They are rounded, so that one stored teacher serves targets that look alike.
    """

    def in_steps(ratio: float) -> float:
        return 2 ** (round(2 * math.log2(ratio)) / 2)

    mean = tuple(round(8 * value) / 8 for value in wanted.colours.mean)
    contrast = in_steps(sum(wanted.colours.spread) / sum(own.colours.spread))
    colours = own.colours, Colours(mean, tuple(contrast * value for value in own.colours.spread))
    larger = float(np.clip(in_steps(wanted.scale / own.scale), 0.7, 1.4))
    return RestyledView(
        side,
        squash=True,
        flip=0.5 * symmetry.mirrors,
        turns=symmetry.turns,
        rotate=45 if symmetry.turns == 4 else 10,
        translate=0.075,
        magnify=(0.8 * min(1, larger), 2 * max(1, larger)),
        blur=0.5,
        blur_sigma=(0.1, side / 48),
        colours=colours,
        tint=0.4,
    )
