"""Trains `adapt`'s other head, concept embeddings on pooled features, so that the class follows from the concepts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch
from trainer.adaptation.groups import find_groups, free_concepts
from trainer.adaptation.source_memory import SourceMemory
from trainer.adaptation.target_labels import SMALL_TARGET
from trainer.collectives import from_first_rank, from_previous_row
from trainer.errors import InputError
from trainer.methods.base import Batches, Given, Method
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.parts import PartModel
from trainer.models.spec import ModelSpec
from trainer.objectives.contrast import contrastive_loss
from trainer.objectives.supervised import at_least_float32, concept_loss

MASKS, _FAINTEST = 1024, 0.3
_GROUP_DOUBT = 0.1
"""Concepts that are trained to 0 and 1 say too little of a hard image, which costs over a point on new ones."""
_FEWEST_FOR_GROUPS = 4
"""Target images a class. Groups carry over less well to a domain that the head has hardly seen."""


class EmbeddingTraining(Method):
    """The part of `Adapt` that only this head needs. Its settings are `adapt`'s."""

    keeps_head = follows_probe = False
    model: ConceptEmbeddingModel | PartModel
    # The labelling, which checkpoints hold.
    kinds: Tensor
    kind_classes: Tensor
    kind_concepts: Tensor
    probe_weight: Tensor
    probe_bias: Tensor
    groups: Tensor
    # What follows from it.
    masks: Tensor
    kinds_of_classes: Tensor
    recalled: Tensor
    recalled_kinds: Tensor

    def __init__(self, spec: ModelSpec, settings: Any) -> None:
        super().__init__(spec, settings)
        if settings.dropout == 1:
            raise InputError("adapt.dropout: 1 would hide every feature. Lower it.")
        # A sample picks its mask by its own random number, so that any number of ranks hides the same features.
        own = torch.Generator().manual_seed(torch.initial_seed())  # however many numbers the weights have taken
        self._draws = torch.rand(MASKS, self.model.backbone.width, generator=own)

    def _keep(self, persistent: bool, **tensors: Tensor) -> None:
        for name, value in tensors.items():
            own = value.to(self.model.head.weight.device, copy=True, memory_format=torch.contiguous_format)
            self.register_buffer(name, own, persistent)

    def _start_embeddings(self, model: ConceptEmbeddingModel, memory: SourceMemory) -> None:
        groups = from_first_rank(self._groups(memory, len(self.kinds)))
        model.drop_concepts(model.concept_names[self.spec.concepts + groups.shape[1] :])
        if not self.keeps_head:
            model.start_from_groups(groups, first=self.spec.concepts)
        self._keep(True, groups=torch.where(groups < 0, -1, groups.clamp(_GROUP_DOUBT, 1 - _GROUP_DOUBT)))

    def _groups(self, memory: SourceMemory, target_images: int) -> Tensor:
        most, fill = len(self.model.concept_names) - self.spec.concepts, self.settings.discovered is not None
        if self.keeps_head:  # its concepts keep their meanings
            return self.source_memory.groups if self.source_memory else torch.full((self.spec.classes, most), -1.0)
        if not self.settings.grouped or 0 < target_images < _FEWEST_FOR_GROUPS * self.spec.classes:
            return free_concepts(self.spec.classes, self.spec.concepts, most, fill)
        means = F.normalize(F.one_hot(memory.classes, self.spec.classes).T.float(), p=1, dim=1) @ memory.means
        return find_groups(means, memory.concepts, memory.classes, most, fill)

    def _ready_embeddings(self, given: Given, has_moved: bool) -> None:
        assert self.source_memory is not None
        # Where the target is the source's own domain, fitting the labelled images counts for more than reach.
        rate = self.settings.dropout / (1 if has_moved else 2)
        # A new domain's features are fainter. Where few images show that, the head learns it from faded ones.
        is_small = has_moved and len(self.kinds) < SMALL_TARGET
        strengths = torch.linspace(_FAINTEST if is_small else 1, 1, MASKS)[:, None]
        self._keep(False, masks=(self._draws >= rate) / (1 - rate) * strengths)
        self._keep(False, kinds_of_classes=F.one_hot(self.kind_classes, self.spec.classes).float())
        if "source" not in given.images:
            recalled, kinds = self.source_memory.recall(given.balanced)
            self._keep(False, recalled=F.pad(recalled, (0, self.model.backbone.regions_width)), recalled_kinds=kinds)
        is_alone = "target" in given.images and hasattr(self, "probe_weight") and not self.target_hints()
        self.follows_probe = is_small and is_alone and self.settings.lambda_probe > 0

    def _embedding_losses(
        self, model: ConceptEmbeddingModel, batches: Batches, stored: Tensor, masks: Tensor, *targets: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        (labels, truth, weights), settings, features = targets, self.settings, model.backbone(stored)
        code = model.embeddings(features * self.masks[masks[:, 0]])
        embedding, concept_logits = model.mix(code)
        concepts = concept_logits.sigmoid()
        if count := self.spec.concepts:  # the class sends them no gradient, so that they report the image alone
            concepts = torch.cat([concepts[:, :count].detach(), concepts[:, count:]], 1)
            embedding = model.mix(code, concepts, torch.ones_like(concepts, dtype=torch.bool))[0]
        logits = model.head(embedding)
        terms = {"class": _class_loss(logits, labels, weights, settings.smoothing)}
        terms["concept"] = concept_loss(concept_logits, truth)
        if settings.lambda_swap or settings.lambda_leak:
            own = [concepts, logits, truth, labels[:, None], weights[:, None]]
            has_table = self.spec.concepts > len(self.spec.word_concepts)
            terms |= _swap_losses(model, code, own, len(batches), has_table, settings.smoothing)
        if settings.lambda_contrast:
            again = model.mix(model.embeddings(features * self.masks[masks[:, 1]]))[0]
            first, second = (rows.unflatten(0, (len(batches), -1)) for rows in (embedding, again))
            terms["contrast"] = contrastive_loss(first, second, settings.temperature)
        if self.follows_probe:
            hidden = (features * self.masks[masks[:, 1]]).chunk(len(batches))
            terms["probe"] = self._probe_loss(model, hidden[list(batches).index("target")])
        return terms, logits

    def _recalled(self, target: Batch) -> Batch:
        """In place of the source's images, features drawn from the memory of them."""
        rows = (target.random[:, 2] * len(self.recalled)).long()
        kinds = self.recalled_kinds[rows]
        labels, concepts = self.kind_classes[kinds], self.kind_concepts[kinds]
        return Batch({"train": self.recalled[rows]}, labels, concepts, rows, target.valid, target.random.roll(2, 1))

    def _probe_loss(self, model: ConceptEmbeddingModel, features: Tensor) -> Tensor:
        """A few labels do not settle the head's answers for the rest of the domain. Dropout reaches around them."""
        taught = torch.addmm(self.probe_bias, features, self.probe_weight).softmax(1) @ self.kinds_of_classes
        logits = model.head(model.mix(model.embeddings(features))[0])
        return F.cross_entropy(at_least_float32(logits), at_least_float32(taught))


def _class_loss(logits: Tensor, labels: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    losses = F.cross_entropy(at_least_float32(logits), labels, reduction="none", label_smoothing=smoothing)
    return (losses * weights).mean()


def _swap_losses(
    model: ConceptEmbeddingModel, code: Tensor, own: list[Tensor], streams: int, has_table: bool, smoothing: float
) -> dict[str, Tensor]:
    """Each row gets another image's concepts, which must bring that image's class, and its logits.

    `own` holds the rows' concepts, logits, true concepts, labels and weights, as columns.
    """
    concepts, logits, truth, labels, weights = _from_other_images(own, streams)
    everywhere = torch.ones_like(concepts, dtype=torch.bool)

    def answer(given: Tensor) -> Tensor:
        return at_least_float32(model.head(model.mix(code, given, everywhere)[0]))

    with_true = with_predicted = answer(concepts)
    if has_table:  # a text model's guess is no truer than the model's own
        with_true = answer(torch.where((truth == 0) | (truth == 1), truth, concepts))
    swap = _class_loss(with_true, labels[:, 0].long(), weights[:, 0].detach(), smoothing)
    # An image leaks into a few logits, which a mean over hundreds of classes would drown.
    return {"swap": swap, "leak": F.mse_loss(with_predicted, logits) * max(1, logits.shape[1] / 32)}


def _from_other_images(columns: list[Tensor], streams: int) -> tuple[Tensor, ...]:
    """Each row gets its predecessor's, stream by stream, so that the pairs are the same on any number of ranks."""
    rows = torch.cat(columns, 1).unflatten(0, (streams, -1)).transpose(0, 1)
    return from_previous_row(rows).transpose(0, 1).flatten(0, 1).split([part.shape[1] for part in columns], 1)
