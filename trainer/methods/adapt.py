"""A concept model on a frozen foundation backbone, with or without concept labels and target labels.

It labels the target once, from stored features and its teachers, and then trains a concept head on both domains.
"""

import dataclasses
import logging
import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from pydantic import field_validator, model_validator
from torch import Tensor

from data_shards import Batch, ImageSet
from trainer.adaptation.class_names import Names, read_class_names
from trainer.adaptation.groups import find_groups, free_concepts
from trainer.adaptation.kinds import fair_sample, sample_size
from trainer.adaptation.labelled import Features, Labelled, read_labelled
from trainer.adaptation.labelling import Constants, Hints, Teacher
from trainer.adaptation.source_memory import SourceMemory
from trainer.adaptation.space import Space
from trainer.adaptation.target_labels import SMALL_TARGET, label_target
from trainer.collectives import from_first_rank, from_previous_row
from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share
from trainer.errors import InputError, nearest
from trainer.methods._teacher import SmallTeacher, why_not_tune
from trainer.methods.base import Batches, Given, Losses, Method, Need, Step, StreamName
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.spec import ModelSpec
from trainer.objectives.contrast import contrastive_loss
from trainer.objectives.supervised import accuracy, at_least_float32, concept_loss, labels_of

_log = logging.getLogger(__name__)
_DROPOUT_MASKS, _FAINTEST = 1024, 0.3
_GROUP_DOUBT = 0.1
"""Concepts that are trained to 0 and 1 say too little of a hard image, which costs over a point on new ones."""
_FEWEST_FOR_GROUPS = 4
"""Target images a class. Groups carry over less well to a domain that the head has hardly seen."""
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
    discovered: NonNegativeInt | None = None
    """Concepts to discover beside the labelled ones; by default as many as it takes to tell the classes apart."""
    grouped: bool = True
    """Discovered concepts are what groups of similar classes share. Otherwise training alone shapes them."""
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


class Adapt(Method):
    auto_backbones = ("facebook/dinov2-small",) * 2
    auto_image_size = 224
    static_step = uses_stored_features = soft_concepts = likes_inner_features = True
    keeps_head = follows_probe = False
    names = Names({})
    hesitation: str | None = None
    model: ConceptEmbeddingModel
    settings: Settings
    # The labelling, which checkpoints hold.
    kinds: Tensor
    weights: Tensor
    distance: Tensor
    probe_weight: Tensor
    probe_bias: Tensor
    kind_classes: Tensor
    kind_concepts: Tensor
    groups: Tensor
    meanings: Tensor
    first_concepts: Tensor
    # What follows from it.
    masks: Tensor
    kinds_of_classes: Tensor
    recalled: Tensor
    recalled_kinds: Tensor

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        whitened = spec.network.model_copy(update={"whitening": True})
        super().__init__(dataclasses.replace(spec, network=whitened, frozen=True), settings)
        if settings.dropout == 1:
            raise InputError("adapt.dropout: 1 would hide every feature. Lower it.")
        # A sample picks its mask by its own random number, so that any number of ranks hides the same features.
        own = torch.Generator().manual_seed(torch.initial_seed())  # however many numbers the weights have taken
        self._draws = torch.rand(_DROPOUT_MASKS, self.model.backbone.width, generator=own)
        self._shares = _given_shares(settings.shares, spec.class_names)
        self.register_load_state_dict_pre_hook(Adapt._take_labelling)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel:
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
        if "target" in images and not hasattr(self, "meanings"):

            def is_far() -> bool:
                own = read_labelled({"source": images["source"]}, given.peek, self.model.backbone.part_widths)
                return from_first_rank(Space(own.source, own.source_kinds, own.widths).is_far)

            remembered = earlier.meanings if earlier and earlier.meanings.numel() else None
            source, policy = images.get("source", remembered), self.settings.class_names
            self.names = read_class_names(self.spec.class_names, source, images["target"], given.words, policy, is_far)
        features = given.features()
        labelled = read_labelled(images, features, self.model.backbone.part_widths, earlier)
        is_copy = earlier is not None and not {"source", "labelled"} & images.keys()  # a copy of a copy would fade
        memory = earlier if earlier and is_copy else from_first_rank(labelled.memory())
        facts = {} if hasattr(self, "kinds") else self._label(given, labelled, memory)
        if not hasattr(self, "meanings"):
            self._keep(True, meanings=memory.meanings if self.names.meanings is None else self.names.meanings)
        self.source_memory = memory._replace(groups=self.groups.round().cpu(), meanings=self.meanings.cpu())

        # Where the target is the source's own domain, fitting the labelled images counts for more than reach.
        has_moved = "target" not in images or float(self.distance) >= Constants.least_distance
        rate = self.settings.dropout / (1 if has_moved else 2)
        # A new domain's features are fainter. Where few images show that, the head learns it from faded ones.
        is_small = has_moved and len(self.kinds) < SMALL_TARGET
        strengths = torch.linspace(_FAINTEST if is_small else 1, 1, _DROPOUT_MASKS)[:, None]
        self._keep(False, masks=(self._draws >= rate) / (1 - rate) * strengths)
        self._keep(False, kinds_of_classes=F.one_hot(self.kind_classes, self.spec.classes).float())
        if "source" not in images:
            recalled, kinds = self.source_memory.recall(given.balanced)
            self._keep(False, recalled=recalled, recalled_kinds=kinds)
        if "target" not in images:
            return {}
        is_alone = hasattr(self, "probe_weight") and not self.target_hints()
        self.follows_probe = is_small and is_alone and self.settings.lambda_probe > 0
        if not has_moved and "labelled" not in images:
            self.hesitation = "the target is so like the source that it need not"
        return {"adaptation": facts}

    def _label(self, given: Given, labelled: Labelled, memory: SourceMemory) -> dict[str, Any]:
        """Fills the buffers that a checkpoint holds, and starts the model. Returns what it found, for metrics.json."""
        images, features = given.images, given.features()
        target, space = images.get("target"), Space(labelled.source, labelled.source_kinds, labelled.widths)
        teachers = {"names": self.names.teacher} if self.names.teacher else {}
        facts: dict[str, Any] = {"class_names": self.names.facts}
        if reason := from_first_rank(why_not_tune(images, self.settings.tune, space.is_far)):
            facts["tuned"] = {"used": False, "said": f"No network was tuned: {reason}."}
        else:
            teachers["tuned"], facts["tuned"] = self._tuned_teacher(given)
        found = label_target(labelled, space, target, features, list(teachers.values()), self._shares)
        classes, whitening = memory.classes, self.model.backbone.whitening
        groups = from_first_rank(self._groups(memory, len(found.kinds)))
        self.model.drop_concepts(self.model.concept_names[self.spec.concepts + groups.shape[1] :])
        assert whitening is not None
        if not self.keeps_head:
            whitening.centre.copy_(found.centre)
            whitening.matrix.copy_(found.matrix)
            self.model.start_from_groups(groups, first=self.spec.concepts)
        self._keep(True, kinds=found.kinds, weights=found.weights, distance=torch.tensor(found.distance))
        self._keep(True, groups=torch.where(groups < 0, -1, groups.clamp(_GROUP_DOUBT, 1 - _GROUP_DOUBT)))
        self._keep(True, kind_classes=classes, kind_concepts=memory.concepts)
        if target is None:
            return {}
        weight, bias = whitening.after(*found.probe)
        self._keep(True, probe_weight=weight, probe_bias=bias)
        for name, teacher in teachers.items():
            hints = teacher(fair_sample(target, sample_size(self.spec.classes)))
            self._keep(True, **{f"{name}_probabilities": hints.probabilities, f"{name}_features": hints.features})
        if "source" in images:
            kinds = labelled.source_kinds
            facts["source_accuracy"] = space.held_out_accuracy(labelled.source, kinds, classes.to(kinds))
        else:
            self._keep(True, first_concepts=self._concepts_of(target, features))
        facts |= {"teachers": ["probe", *teachers], "distance": found.distance, "part_weights": space.weights.tolist()}
        return facts | ({"trust_in_source": found.trust} if labelled.shots else {})

    def _tuned_teacher(self, given: Given) -> tuple[Teacher, dict[str, Any]]:
        images = given.images
        target = ImageSet.joined([images[name].without_labels() for name in ("target", "labelled") if name in images])
        with torch.random.fork_rng(devices=[]):
            teacher = SmallTeacher(images["source"], target, self.settings)
            features = given.teach(teacher, target)
        return lambda some: teacher.hints(features(some)), teacher.facts()

    def _groups(self, memory: SourceMemory, target_images: int) -> Tensor:
        most, fill = len(self.model.concept_names) - self.spec.concepts, self.settings.discovered is not None
        if self.keeps_head:  # its concepts keep their meanings
            return self.source_memory.groups if self.source_memory else torch.full((self.spec.classes, most), -1.0)
        if not self.settings.grouped or 0 < target_images < _FEWEST_FOR_GROUPS * self.spec.classes:
            return free_concepts(self.spec.classes, self.spec.concepts, most, fill)
        means = F.normalize(F.one_hot(memory.classes, self.spec.classes).T.float(), p=1, dim=1) @ memory.means
        return find_groups(means, memory.concepts, memory.classes, most, fill)

    @torch.no_grad()
    def _concepts_of(self, images: ImageSet, features: Features) -> Tensor:
        parts = (images.subset(rows.numpy()) for rows in torch.arange(len(images)).split(1024))
        return torch.cat([self.model(features(part)).concepts[:, : self.spec.concepts] for part in parts])

    def _keep(self, persistent: bool, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            own = value.to(self.model.head.weight.device, copy=True, memory_format=torch.contiguous_format)
            self.register_buffer(name, own, persistent)

    def _take_labelling(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """A checkpoint holds the target's labels, lacks the spare concepts, and has settled what the others mean."""
        self.model.drop_concepts(self.model.concept_names[len(state[f"{prefix}model.mixer.bias"]) :])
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
        if "source" not in batches:
            batches = {"source": self._recalled(batches["target"]), **batches}
        targets = [self._targets(name, batch) for name, batch in batches.items()]
        labels, truth, weights = map(torch.cat, zip(*targets, strict=True))
        features = model.backbone(torch.cat([batch.views["train"] for batch in batches.values()]))
        masks = (torch.cat([batch.random for batch in batches.values()]) * _DROPOUT_MASKS).long()
        code = model.embeddings(features * self.masks[masks[:, 0]])
        embedding, concept_logits = model.mix(code)
        logits = model.head(embedding)
        terms = {"class": self._class_loss(logits, labels, weights)}
        terms["concept"] = concept_loss(concept_logits, truth)
        if settings.lambda_swap or settings.lambda_leak:
            own = [concept_logits.sigmoid(), logits, truth, labels[:, None], weights[:, None]]
            terms |= self._swap_losses(code, *_from_other_images(own, len(batches)))
        if settings.lambda_contrast:
            again = model.mix(model.embeddings(features * self.masks[masks[:, 1]]))[0]
            first, second = (rows.unflatten(0, (len(batches), -1)) for rows in (embedding, again))
            terms["contrast"] = contrastive_loss(first, second, settings.temperature)
        if self.follows_probe:
            hidden = (features * self.masks[masks[:, 1]]).chunk(len(batches))
            terms["probe"] = self._probe_loss(hidden[list(batches).index("target")])
        scales = {"concept": settings.lambda_c, "swap": settings.lambda_swap, "leak": settings.lambda_leak}
        scales |= {"contrast": settings.lambda_contrast, "probe": settings.lambda_probe}
        sources = len(batches["source"])
        return Losses(terms, scales, {"source_accuracy": accuracy(logits[:sources], labels[:sources])})

    def _recalled(self, target: Batch) -> Batch:
        """In place of the source's images, features drawn from the memory of them."""
        rows = (target.random[:, 2] * len(self.recalled)).long()
        kinds = self.recalled_kinds[rows]
        labels, concepts = self.kind_classes[kinds], self.kind_concepts[kinds]
        return Batch({"train": self.recalled[rows]}, labels, concepts, rows, target.valid, target.random.roll(2, 1))

    def _targets(self, stream: str, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's class, its concepts (-1 where unknown) and its weight."""
        if stream == "target":
            kinds, weights = self.kinds[batch.index], self.weights[batch.index]
            labels, given = self.kind_classes[kinds], self.kind_concepts[kinds]
            if hasattr(self, "first_concepts"):  # nothing else upholds a concept that differs within a kind
                given = torch.where(given >= 0, given, self.first_concepts[batch.index])
        else:
            labels, weights = labels_of(batch), torch.ones_like(batch.random[:, 0])
            given = batch.random[:, :0] if batch.concepts is None else batch.concepts
        return labels, torch.cat([given, self.groups[labels]], 1), weights

    def _class_loss(self, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        smoothing = self.settings.smoothing
        losses = F.cross_entropy(at_least_float32(logits), labels, reduction="none", label_smoothing=smoothing)
        return (losses * weights).mean()

    def _probe_loss(self, features: Tensor) -> Tensor:
        """A few labels do not settle the head's answers for the rest of the domain. Dropout reaches around them."""
        taught = torch.addmm(self.probe_bias, features, self.probe_weight).softmax(1) @ self.kinds_of_classes
        logits = self.model.head(self.model.mix(self.model.embeddings(features))[0])
        return F.cross_entropy(at_least_float32(logits), at_least_float32(taught))

    def _swap_losses(
        self, code: Tensor, concepts: Tensor, logits: Tensor, truth: Tensor, labels: Tensor, weights: Tensor
    ) -> dict[str, Tensor]:
        """All but `code` are another image's. Its concepts must bring its class, and its logits."""
        everywhere = torch.ones_like(concepts, dtype=torch.bool)

        def answer(given: Tensor) -> Tensor:
            return at_least_float32(self.model.head(self.model.mix(code, given, everywhere)[0]))

        with_predicted = answer(concepts)
        with_true = with_predicted
        if self.spec.concepts > len(self.spec.word_concepts):  # a table's labels; a guess is no truer than the model's
            with_true = answer(torch.where((truth == 0) | (truth == 1), truth, concepts))
        swap = self._class_loss(with_true, labels[:, 0].long(), weights[:, 0].detach())
        # An image leaks into a few logits, which a mean over hundreds of classes would drown.
        return {"swap": swap, "leak": F.mse_loss(with_predicted, logits) * max(1, self.spec.classes / 32)}


def _given_shares(given: list[str] | None, names: tuple[str, ...]) -> Tensor | None:
    if given is None:
        return None
    shares = {name.strip(): float(share) for name, _, share in (own.rpartition("=") for own in given)}
    for name in shares.keys() - set(names):
        raise InputError(f"adapt.shares: the source has no class {name[:100]!r}.{nearest(name, names)}")
    if not any(shares.values()):
        raise InputError("adapt.shares: every share is 0. Give at least one class some.")
    return F.normalize(torch.tensor([shares.get(name, 0.0) for name in names]), p=1, dim=0)


def _from_other_images(columns: list[Tensor], streams: int) -> tuple[Tensor, ...]:
    """Each row gets its predecessor's, stream by stream, so that the pairs are the same on any number of ranks."""
    rows = torch.cat(columns, 1).unflatten(0, (streams, -1)).transpose(0, 1)
    return from_previous_row(rows).transpose(0, 1).flatten(0, 1).split([part.shape[1] for part in columns], 1)
