"""For photos: a concept model on a frozen foundation backbone, with or without concept labels and target labels.

It labels the target once, from stored features, and then trains a concept head on both domains.
"""

import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch, ImageSet
from trainer.adaptation.class_names import Names, Words, read_class_names
from trainer.adaptation.groups import find_groups, free_concepts
from trainer.adaptation.labelling import Tuning
from trainer.adaptation.target_labels import SMALL_TARGET, TargetLabels, label_target
from trainer.collectives import from_first_rank, from_previous_row, rank
from trainer.errors import InputError
from trainer.methods.base import Batches, Features, Losses, Method, Need, Step, StreamName
from trainer.methods.settings.adapt import Settings
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.spec import ModelSpec
from trainer.objectives.contrast import contrastive_loss
from trainer.objectives.supervised import accuracy, at_least_float32, concept_loss, labels_of

_log = logging.getLogger(__name__)
_DROPOUT_MASKS, _FAINTEST = 1024, 0.3
_GROUP_DOUBT = 0.1
"""Concepts that are trained to 0 and 1 say too little of a hard image, which costs over a point on new ones."""
_SAID = {
    "probe": "as a linear probe does, since nothing bolder is supported",
    "centres": "by a linear probe and its own class centres, since its neighbour graph would mislead",
    "even_centres": "by a linear probe and its own class centres; it seems to hold every class",
    "neighbours": "by a linear probe and each image's neighbours",
    "clusters": "by its own clusters, without assuming that it holds every class",
    "all_classes": "by its own clusters; it seems to hold every class",
}


class Adapt(Method):
    auto_backbones = ("facebook/dinov2-small",) * 2
    auto_image_size = 224
    static_step = uses_stored_features = soft_concepts = remembers_source = True
    keeps_head = follows_probe = False
    resumed_groups: Tensor | None = None
    names = Names({})
    hesitation: str | None = None
    model: ConceptEmbeddingModel
    settings: Settings
    masks: Tensor
    kinds: Tensor
    weights: Tensor
    probe_weight: Tensor
    probe_bias: Tensor
    kinds_of_classes: Tensor
    kind_classes: Tensor
    kind_concepts: Tensor
    groups: Tensor
    recalled: Tensor
    recalled_kinds: Tensor
    first_concepts: Tensor

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        whitened = spec.network.model_copy(update={"whitening": True})
        super().__init__(dataclasses.replace(spec, network=whitened, frozen=True), settings)
        if settings.dropout == 1:
            raise InputError("adapt.dropout: 1 would hide every feature. Lower it.")
        # A sample picks its mask by its own random number, so that any number of ranks hides the same features.
        self._draws = torch.rand(_DROPOUT_MASKS, self.model.backbone.width)
        self.register_load_state_dict_pre_hook(Adapt._take_stored_size)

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

    def read_words(self, images: Mapping[str, ImageSet], words: Words) -> None:
        if "target" in images:
            memory = self.source_memory
            remembered = memory.meanings if memory and memory.meanings.numel() else None
            source, policy = images.get("source", remembered), self.settings.class_names
            self.names = read_class_names(self.spec.class_names, source, images["target"], words, policy)
            self.target_hints = self.names.target

    def read_features(self, images: Mapping[str, ImageSet], features: Features) -> dict[str, Any]:
        found = from_first_rank(self._label(images, features) if rank() == 0 else None)
        assert isinstance(found, TargetLabels)
        whitening = self.model.backbone.whitening
        assert whitening is not None
        self.source_memory, groups = found.memory, found.memory.groups
        self.model.drop_concepts(self.model.concept_names[self.spec.concepts + groups.shape[1] :])
        if not self.keeps_head:
            whitening.centre.copy_(found.centre)
            whitening.matrix.copy_(found.matrix)
            self.model.start_from_groups(groups, first=self.spec.concepts)
        # Where the target is the source's own domain, fitting the labelled images counts for more than reach.
        has_moved = found.evidence.get("distance", math.inf) >= Tuning.least_distance
        rate = self.settings.dropout / (1 if has_moved else 2)
        # A new domain's features are fainter. Where few images show that, the head learns it from faded ones.
        faintest = _FAINTEST if has_moved and len(found.kinds) < SMALL_TARGET else 1
        strengths = torch.linspace(faintest, 1, _DROPOUT_MASKS)[:, None]
        self._keep(False, masks=(self._draws >= rate) / (1 - rate) * strengths)
        self._keep(True, kinds=found.kinds, weights=found.weights)
        self._keep(True, groups=torch.where(groups < 0, -1, groups.clamp(_GROUP_DOUBT, 1 - _GROUP_DOUBT)))
        self._keep(True, kind_classes=found.classes, kind_concepts=found.concepts)
        if "source" not in images:
            recalled, kinds = self.source_memory.recall(self.draws_balanced)
            self._keep(False, recalled=recalled, recalled_kinds=kinds)
            with torch.no_grad():
                first = [self.model(rows).concepts for rows in features(images["target"]).split(1024)]
            self._keep(True, first_concepts=torch.cat(first)[:, : self.spec.concepts])
        if "target" not in images:
            return {}
        by_probe = found.strategy == "probe" and self.target_hints is None
        self.follows_probe = by_probe and has_moved and self.settings.lambda_probe > 0
        weight, bias = whitening.after(*found.probe)
        self._keep(True, probe_weight=weight, probe_bias=bias)
        self._keep(False, kinds_of_classes=F.one_hot(found.classes, self.spec.classes).float())
        _log.info("The target is labelled %s.", _SAID[found.strategy])
        facts = {"strategy": found.strategy, **found.evidence, "class_names": self.names.facts}
        if by_probe and "labelled" not in images:
            self.hesitation = "the target supports nothing bolder than a linear probe"
            self.hesitation = self.hesitation if has_moved else "the target is so like the source that it need not"
        return {"adaptation": facts}

    def _label(self, images: Mapping[str, ImageSet], features: Features) -> TargetLabels:
        remembered = None if "source" in images else self.source_memory
        tuning = Tuning(balanced=self.draws_balanced)
        found = label_target(images, features, self.settings.strategy, tuning, self.target_hints, remembered)
        memory = remembered if remembered and "labelled" not in images else found.memory  # a copy of a copy would fade
        most, fill = len(self.model.concept_names) - self.spec.concepts, self.settings.discovered is not None
        # Groups carry over less well to a domain that the head has hardly seen.
        is_sparse = 0 < len(found.kinds) < tuning.fewest_per_class * self.spec.classes
        if self.resumed_groups is not None:
            groups = self.resumed_groups
        elif self.keeps_head:  # its concepts keep their meanings
            groups = self.source_memory.groups if self.source_memory else torch.full((self.spec.classes, most), -1.0)
        elif self.settings.grouped and not is_sparse:
            means = F.normalize(F.one_hot(memory.classes, self.spec.classes).T.float(), p=1, dim=1) @ memory.means
            groups = find_groups(means, memory.concepts, memory.classes, most, fill)
        else:
            groups = free_concepts(self.spec.classes, self.spec.concepts, most, fill)
        meanings = memory.meanings if self.names.meanings is None else self.names.meanings
        return found._replace(memory=memory._replace(groups=groups, meanings=meanings))

    def _keep(self, persistent: bool, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            self.register_buffer(name, value.to(self.model.head.weight.device, copy=True), persistent)

    def _take_stored_size(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """A checkpoint lacks the spare concepts, and has settled what the others mean."""
        self.model.drop_concepts(self.model.concept_names[len(state[f"{prefix}model.mixer.bias"]) :])
        # One from before there were groups has only free concepts, lists them with the kinds', and lacks the probe.
        free = torch.full((self.spec.classes, len(self.model.concept_names) - self.spec.concepts), -1.0)
        self.resumed_groups = state.setdefault(f"{prefix}groups", free).round().cpu()
        state[f"{prefix}kind_concepts"] = state[f"{prefix}kind_concepts"][:, : self.spec.concepts]
        for name in {"probe_weight", "probe_bias"} & self._buffers.keys():
            state.setdefault(prefix + name, getattr(self, name))

    def held_back(self) -> str | None:
        return self.hesitation

    def after_init(self, taken: list[str]) -> None:
        self.keeps_head = {"backbone.whitening", "embed"} <= set(taken)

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


def _from_other_images(columns: list[Tensor], streams: int) -> tuple[Tensor, ...]:
    """Each row gets its predecessor's, stream by stream, so that the pairs are the same on any number of ranks."""
    rows = torch.cat(columns, 1).unflatten(0, (streams, -1)).transpose(0, 1)
    return from_previous_row(rows).transpose(0, 1).flatten(0, 1).split([part.shape[1] for part in columns], 1)
