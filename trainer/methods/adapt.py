"""A concept model on a frozen foundation backbone, with or without concept labels and target labels.

It labels the target once, from stored features and its teachers, and then trains a concept head on both domains:
a few parts of the image for each class, or concept embeddings where parts would cost accuracy.
"""

import dataclasses
import logging
import math
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import field_validator, model_validator
from torch import Tensor

from data_shards import Batch, ImageSet
from trainer.adaptation.class_names import Names, read_class_names
from trainer.adaptation.concept_probe import concept_accuracies, fit_across_domains
from trainer.adaptation.head_whitening import head_whitening
from trainer.adaptation.labelled import Features, Labelled, read_labelled
from trainer.adaptation.labelling import Constants, Hints
from trainer.adaptation.parts import Lesson, Parts
from trainer.adaptation.source_memory import SourceMemory
from trainer.adaptation.space import Space
from trainer.adaptation.target_labels import TargetLabels
from trainer.collectives import from_first_rank, rank, sum_over_ranks
from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share
from trainer.errors import InputError, nearest
from trainer.methods._embeddings import MASKS, EmbeddingTraining
from trainer.methods._parts import PartSearch, why_no_parts
from trainer.methods._pseudo_labels import Labeller
from trainer.methods._removal import check_removal, remove
from trainer.methods._sample import Sample
from trainer.methods.base import Batches, Given, Losses, Need, Step, StreamName
from trainer.models.backbones import build_backbone
from trainer.models.classifier import Classifier
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.erasure import Erasure
from trainer.models.parts import PartModel
from trainer.models.spec import ModelSpec
from trainer.objectives.supervised import accuracy, labels_of

_log = logging.getLogger(__name__)
_TEACHERS = ("names", "tuned")


class Settings(Section):
    tune: Literal["auto", "always", "never"] = "auto"
    """Train a small network on the restyled source, as a teacher; auto does if the images are unlike web photos."""
    teacher_steps: PositiveInt = 300
    """Its steps, of 24 images each."""
    teacher_weights: str | None = None
    """A file of ResNet-18's weights for it, in place of the published ones."""
    shares: list[str] | None = None
    """The target's class shares or counts, if you know them, as in [healthy=9, faulty=1]. Other classes have none."""
    class_names: Literal["auto", "always", "never"] = "auto"
    """Let `text_model` read the class names as a second teacher; auto does if that works on the labelled images."""
    parts: Literal["auto", "always", "never"] = "auto"
    """Find each concept in a part of the image, in place of concept embeddings; auto does if that costs little."""
    without: list[str] | None = None
    """Concepts of `init`'s model that this one must not rely on. `conceptshift edit` sets it."""
    discovered: NonNegativeInt | None = None
    """Concepts to discover beside the labelled ones; by default as many as it takes to tell the classes apart."""
    grouped: bool = True
    """Without parts, discovered concepts are what groups of similar classes share. false leaves them to training."""
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 2.0
    """Weight of the concept loss."""
    lambda_swap: NonNegativeFloat = 1.0
    """Weight of the swap loss, which makes the class follow from the concepts."""
    lambda_leak: NonNegativeFloat = 1.0
    """Weight of the leak loss: two images that are given the same concepts get the same logits."""
    lambda_probe: NonNegativeFloat = 3.0
    """Weight of the linear probe's answers around the target's images, if those are few."""
    lambda_contrast: NonNegativeFloat = 0.0
    """Weight of NT-Xent between two passes of an image with different dropout."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    dropout: Share = 0.5
    """Share of features that each training pass hides. With much less, the head is worse than a probe on new images."""
    smoothing: Share = 0.05
    """Label smoothing."""

    @field_validator("shares")
    @classmethod
    def _are_shares(cls, given: list[str] | None) -> list[str] | None:
        for own in given or ():
            name, _, share = own.rpartition("=")
            if not name or len(share) > 32 or not share.strip().replace(".", "", 1).isdecimal():
                raise ValueError(f"{own[:100]!r} is not a class and a number, as in healthy=0.9")
        return given

    @model_validator(mode="before")
    @classmethod
    def _without_strategy(cls, values: Any) -> Any:
        """Stored runs name every setting, and so one that is gone. Their labels are in their checkpoints."""
        if isinstance(values, dict) and {"strategy", "smoothing", "dropout", "temperature"} <= values.keys():
            return {name: value for name, value in values.items() if name != "strategy"}
        return values


class Adapt(EmbeddingTraining):
    auto_backbones = ("facebook/dinov2-small",) * 2
    auto_image_size = 224
    static_step = uses_stored_features = soft_concepts = likes_inner_features = True
    names = Names({})
    hesitation: str | None = None
    settings: Settings
    # Checkpoints hold these too.
    weights: Tensor
    distance: Tensor
    meanings: Tensor
    first_concepts: Tensor
    concept_weight: Tensor
    concept_bias: Tensor
    anchors: Tensor
    part_names: Tensor

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        whitened = spec.network.model_copy(update={"whitening": True})
        super().__init__(dataclasses.replace(spec, network=whitened, frozen=True), settings)
        self._shares = _given_shares(settings.shares, spec.class_names)
        self.register_load_state_dict_pre_hook(Adapt._take_labelling)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel | PartModel:
        if spec.parts is not None:
            return PartModel(spec, build_backbone(spec).requires_grad_(False))
        bits, tabled = math.ceil(math.log2(spec.classes)), spec.concepts - len(spec.word_concepts)
        # The most that may be needed. The spare ones are dropped once the features are known.
        most = 0 if tabled >= 2 * bits else max(16, 6 * bits)
        discovered = most if settings.discovered is None else settings.discovered
        if not spec.concepts + discovered:
            raise InputError("adapt.discovered is 0 and the source has no concept labels. Raise it, or give a table.")
        model = ConceptEmbeddingModel(spec, settings.embedding_size, discovered)
        model.backbone.requires_grad_(False)
        return model

    def streams(self) -> dict[StreamName, Need]:
        return dict.fromkeys(("source", "labelled", "target"), Need(random_draws=5, optional=True))

    def prepare(self, given: Given) -> dict[str, Any]:
        images, earlier = given.images, given.source_memory()
        self.source_memory, self.keeps_head = earlier, {"backbone.whitening", "embed"} <= set(given.initial_parts)
        self.keeps_head &= not self.settings.without
        if "target" in images and not hasattr(self, "meanings"):

            def is_far() -> bool:
                width, widths = self.model.backbone.width, self.model.backbone.part_widths
                own = read_labelled({"source": images["source"]}, lambda some: given.peek(some)[:, :width], widths)
                return from_first_rank(Space(own.source, own.source_kinds, own.widths).is_far)

            remembered = earlier.meanings if earlier and earlier.meanings.numel() else None
            source, policy = images.get("source", remembered), self.settings.class_names
            self.names = read_class_names(self.spec.class_names, source, images["target"], given.words, policy, is_far)
        before, erasure = self._earlier_model(given)
        labeller = Labeller(given, self.settings, self.model.backbone, erasure)
        labelled = read_labelled(images, labeller.features, self.model.backbone.part_widths, earlier)
        is_copy = earlier is not None and not {"source", "labelled"} & images.keys()  # a copy of a copy would fade
        memory = earlier if earlier and is_copy else from_first_rank(labelled.memory())
        facts, of_head = dict[str, Any](), dict[str, Any]()
        if not hasattr(self, "kinds"):
            facts = self._label(labeller, labelled, memory)
            is_suspect = facts.get("surroundings_mislead", False)  # only parts let the user see and remove them
            of_head = self._start_head(given, memory, before, erasure, is_suspect)
        elif self.spec.concepts and {"source", "target"} <= images.keys() and not hasattr(self, "concept_weight"):
            self._teach_concepts(given, self._sample(given))  # an earlier release began the run
        if not hasattr(self, "meanings"):
            self._keep(True, meanings=memory.meanings if self.names.meanings is None else self.names.meanings)
        self.source_memory = memory._replace(groups=self.groups.round().cpu(), meanings=self.meanings.cpu())

        has_moved = "target" not in images or float(self.distance) >= Constants.least_distance
        if isinstance(self.model, PartModel):
            noise = torch.randn(MASKS, len(self.anchors), generator=torch.Generator().manual_seed(given.seed))
            self._keep(False, masks=noise)
            self.model.head.requires_grad_("source" in images)  # without the source, only the detectors adapt
        else:
            self._ready_embeddings(given, has_moved)
        if not has_moved and "labelled" not in images:
            self.hesitation = "its classes seem to lie where the source's do"
        return {"concepts": of_head} | ({"adaptation": facts} if "target" in images else {})

    def _earlier_model(self, given: Given) -> tuple[Classifier | None, Erasure]:
        """`init`'s, if this run builds on its parts or removes its concepts, and all that has been removed so far."""
        if isinstance(self.model, PartModel):  # it has been resumed
            return None, self.model.erasure
        device, without = self.model.head.weight.device, self.settings.without
        before, erasure = given.initial_model(), Erasure(self.model.backbone.width).to(device)
        if isinstance(before, PartModel):
            erasure = before.erasure
        elif not without:
            return None, erasure
        if without:
            check_removal(without, before, given.images, self.model.backbone, self.settings.parts)
        assert before is not None
        before, erasure = before.to(device), erasure.to(device)
        if without:
            remove(without, before, self._sample(given), erasure)
        return before, erasure

    def _sample(self, given: Given) -> Sample:
        return Sample.of(given.images, given.features(), self.model.backbone)

    def _label(self, labeller: Labeller, labelled: Labelled, memory: SourceMemory) -> dict[str, Any]:
        """Fills the buffers that a checkpoint holds. Returns what it found, for metrics.json."""
        if target := labeller.images.get("target"):
            found, space, hints, facts = labeller.label(labelled, self.names, self._shares, self.spec.classes)
        else:
            found, hints, facts = TargetLabels(torch.zeros(0).long(), torch.zeros(0), None, 0.0, 1.0), {}, {}
            space = Space(labelled.source, labelled.source_kinds, labelled.widths)
        whitening = self.model.backbone.whitening
        assert whitening is not None
        if not self.keeps_head:
            fitted = head_whitening(labelled, space, target, found.kinds, labeller.features) if rank() == 0 else ()
            for buffer, values in zip((whitening.centre, whitening.matrix), from_first_rank(fitted), strict=True):
                buffer.copy_(values)
        self._keep(True, kinds=found.kinds, weights=found.weights, distance=torch.tensor(found.distance))
        self._keep(True, kind_classes=memory.classes, kind_concepts=memory.concepts)
        if found.probe:
            weight, bias = whitening.after(*found.probe)
            self._keep(True, probe_weight=weight, probe_bias=bias)
        for name, own in hints.items():
            self._keep(True, **{f"{name}_probabilities": own.probabilities, f"{name}_features": own.features})
        return facts

    def _start_head(
        self, given: Given, memory: SourceMemory, before: Classifier | None, erasure: Erasure, is_suspect: bool
    ) -> dict[str, Any]:
        """Chooses between parts and concept embeddings, and gives that head its first weights."""
        images, spec, backbone = given.images, self.spec, self.model.backbone
        reason = why_no_parts(backbone, self.settings, len(self.kinds), spec.classes)
        if self.keeps_head:
            reason = "the model that it goes on from has none"
        facts: dict[str, Any] = {"parts": {"used": False, "reason": reason}}
        if isinstance(before, PartModel) and backbone.finder and self.settings.parts != "never":
            reason = None
        if "source" not in images:
            if reason is None and isinstance(before, PartModel):
                spec = dataclasses.replace(spec, parts=before.concept_names[spec.concepts :])
                self._use_parts(spec, Parts(before.detectors, before.head, before.detectors.directions), erasure)
                facts = {"parts": {"used": True}}
            elif reason is None:
                facts["parts"]["reason"] = "that takes the source's images"
        elif spec.concepts or reason is None:
            sample = self._sample(given)
            concepts, accuracies = self._teach_concepts(given, sample)
            if reason is None:
                search = PartSearch(spec, self.settings, sample, self._lesson(sample, concepts), erasure)
                parts = from_first_rank(search.run(before, given.seed, is_suspect) if rank() == 0 else None)
                assert parts is not None
                facts["parts"] = parts.facts
                if parts.parts and not parts.parts.head.wiring.any():
                    raise InputError("No concept is left to tell the classes by. Remove fewer, or give more images.")
                if parts.parts:
                    self._use_parts(parts.spec, parts.parts, erasure)
                    accuracies = list(parts.concept_accuracies)
            if spec.concepts:
                facts["held_out_accuracy"] = dict(zip(spec.concept_names, accuracies, strict=True))
        if isinstance(self.model, ConceptEmbeddingModel):
            self._start_embeddings(self.model, memory)
        if "source" not in images and "target" in images:
            self._keep(True, first_concepts=self._concepts_of(images["target"], given.features()))
        return facts

    def _use_parts(self, spec: ModelSpec, parts: Parts, erasure: Erasure) -> None:
        device = self.model.head.weight.device
        self.spec, self.model = spec, PartModel(spec, self.model.backbone)
        self.model.detectors, self.model.head, self.model.erasure = parts.detectors, parts.head, erasure
        for trained in (parts.detectors, parts.head):
            trained.to(device).requires_grad_()
        numbers = torch.tensor([int(name.removeprefix("concept_")) for name in spec.parts or ()], dtype=torch.int64)
        anchors = F.normalize(parts.anchors.detach(), dim=1)
        self._keep(True, anchors=anchors, part_names=numbers, groups=torch.zeros(spec.classes, 0))

    def _teach_concepts(self, given: Given, sample: Sample) -> tuple[Tensor, list[float | None]]:
        """Fits the probe that stands in for missing concept labels, to a table's labels and to the phrases' scores.

        Returns the sample's concepts, and the probe's accuracy for each on labelled images that it has not seen.
        """
        known, is_target = sample.labelled.concepts, sample.is_target
        scores = given.phrases(
            ImageSet.joined([own.without_labels() for own in (sample.labelled, sample.target) if own])
        )
        scores[: len(known)] = np.where((known == 0) | (known == 1), known, scores[: len(known)])
        concepts = torch.from_numpy(scores).to(sample.stored)
        if not self.spec.concepts:
            return concepts, []
        rows, held_out = F.normalize(sample.pooled, dim=1), sample.is_held_out & ~is_target
        weight, bias = fit_across_domains(rows, torch.where(held_out[:, None], -1, concepts), is_target)
        accuracies = concept_accuracies(F.linear(rows[held_out], weight, bias).sigmoid(), concepts[held_out])
        weight, bias = from_first_rank([own.cpu() for own in fit_across_domains(rows, concepts, is_target)])
        self._keep(True, concept_weight=weight, concept_bias=bias)
        is_guessed = is_target[:, None] | ((concepts > 0) & (concepts < 1))
        return torch.where(is_guessed, self._taught_concepts(sample.stored), concepts), accuracies

    def _taught_concepts(self, stored: Tensor) -> Tensor:
        with torch.autocast(stored.device.type, enabled=False):  # the weights are large, and cancel each other
            unit = F.normalize(stored[:, : self.model.backbone.width], dim=1)
            return F.linear(unit, self.concept_weight, self.concept_bias).sigmoid()

    def _lesson(self, sample: Sample, concepts: Tensor) -> Lesson:
        labels = torch.cat([sample.labels, self.kind_classes[self.kinds[sample.target_rows]]])
        weights = F.pad(self.weights[sample.target_rows], (len(sample.labelled), 0), value=1)
        return Lesson(sample.regions.features, labels, concepts, weights, sample.is_target)

    @torch.no_grad()
    def _concepts_of(self, images: ImageSet, features: Features) -> Tensor:
        parts = (images.subset(rows.numpy()) for rows in torch.arange(len(images)).split(1024))
        return torch.cat([self.model(features(part)).concepts[:, : self.spec.concepts] for part in parts])

    def _take_labelling(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """A checkpoint holds the target's labels, lacks the spare concepts, and has settled what the others mean."""
        if (numbers := state.get(f"{prefix}part_names")) is None:
            self.model.drop_concepts(self.model.concept_names[len(state[f"{prefix}model.mixer.bias"]) :])
        elif not isinstance(self.model, PartModel):
            self.spec = dataclasses.replace(self.spec, parts=tuple(f"concept_{own}" for own in numbers.tolist()))
            self.model = PartModel(self.spec, self.model.backbone).to(self.model.head.weight.device)
        # Those of earlier releases lack some of it, and the earliest list free concepts with the kinds'.
        state[f"{prefix}kind_concepts"] = state[f"{prefix}kind_concepts"][:, : self.spec.concepts]
        free = torch.full((self.spec.classes, len(self.model.concept_names) - self.spec.concepts), -1.0)
        for name, value in {"groups": free, "distance": torch.tensor(1.0), **self._buffers}.items():
            if value is not None and name not in self._non_persistent_buffers_set:
                state.setdefault(prefix + name, value)
        own = {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}
        self._keep(True, **{name: value for name, value in own.items() if "." not in name})

    def target_hints(self) -> dict[str, Hints]:
        stored = self._buffers
        parts = {name: (stored.get(f"{name}_probabilities"), stored.get(f"{name}_features")) for name in _TEACHERS}
        return {
            name: Hints(one.cpu(), other.cpu())
            for name, (one, other) in parts.items()
            if one is not None and other is not None
        }

    def held_back(self) -> str | None:
        return self.hesitation

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, model = self.settings, self.model
        if "source" not in batches and isinstance(model, ConceptEmbeddingModel):
            batches = {"source": self._recalled(batches["target"]), **batches}
        targets = [self._targets(name, batch) for name, batch in batches.items()]
        labels, truth, weights = map(torch.cat, zip(*targets, strict=True))
        stored = torch.cat([batch.views["train"] for batch in batches.values()])
        masks = (torch.cat([batch.random for batch in batches.values()]) * MASKS).long()
        scales = {"concept": settings.lambda_c, "swap": settings.lambda_swap, "leak": settings.lambda_leak}
        scales |= {"contrast": settings.lambda_contrast, "probe": settings.lambda_probe}
        if isinstance(model, PartModel):
            is_target = [torch.full_like(own[0], name != "source") for name, own in zip(batches, targets, strict=True)]
            regions = model.detectors.whitened(model.backbone.regions(stored).features)
            lesson = Lesson(regions, labels, truth, weights, torch.cat(is_target))
            parts = Parts(model.detectors, model.head, self.anchors)
            terms, logits = parts.losses(lesson, self.masks[masks[:, 0]], settings.smoothing, sum_over_ranks)
        else:
            terms, logits = self._embedding_losses(model, batches, stored, masks, labels, truth, weights)
        sources = len(batches.get("source", ()))
        return Losses(
            terms, scales, {"source_accuracy": accuracy(logits[:sources], labels[:sources])} if sources else {}
        )

    def _targets(self, stream: str, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's class, its concepts (-1 where unknown) and its weight."""
        if stream == "target":
            kinds, weights = self.kinds[batch.index], self.weights[batch.index]
            labels, given = self.kind_classes[kinds], batch.random[:, :0]
            # Its concepts come from the image, and never from its pseudo-label.
            if hasattr(self, "first_concepts"):
                given = self.first_concepts[batch.index]
            elif self.spec.concepts:
                given = self._taught_concepts(batch.views["train"])
        else:
            labels, weights = labels_of(batch), torch.ones_like(batch.random[:, 0])
            given = batch.random[:, :0] if batch.concepts is None else batch.concepts
            if self.spec.word_concepts and hasattr(self, "concept_weight"):  # the stream's guesses lean on the class
                given = torch.where((given > 0) & (given < 1), self._taught_concepts(batch.views["train"]), given)
        return labels, torch.cat([given, self.groups[labels]], 1), weights


def _given_shares(given: list[str] | None, names: tuple[str, ...]) -> Tensor | None:
    if given is None:
        return None
    shares = {name.strip(): float(share) for name, _, share in (own.rpartition("=") for own in given)}
    for name in shares.keys() - set(names):
        raise InputError(f"adapt.shares: the source has no class {name[:100]!r}.{nearest(name, names)}")
    if not any(shares.values()):
        raise InputError("adapt.shares: every share is 0. Give at least one class some.")
    return F.normalize(torch.tensor([shares.get(name, 0.0) for name in names]), p=1, dim=0)
