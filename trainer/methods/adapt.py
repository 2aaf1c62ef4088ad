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
from trainer.collectives import from_first_rank, from_previous_row, rank
from trainer.errors import InputError
from trainer.methods.base import Batches, Features, Losses, Method, Need, Step, StreamName
from trainer.methods.settings.adapt import Settings
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.models.spec import ModelSpec
from trainer.objectives.contrast import contrastive_loss
from trainer.objectives.labelling import Tuning
from trainer.objectives.supervised import accuracy, at_least_float32, concept_loss, labels_of
from trainer.objectives.target_labels import TargetLabels, label_target

_log = logging.getLogger(__name__)
_DROPOUT_MASKS = 1024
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
    static_step = True
    uses_stored_features = True
    keeps_whitening = follows_probe = False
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

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        whitened = spec.network.model_copy(update={"whitening": True})
        super().__init__(dataclasses.replace(spec, network=whitened), settings)
        if settings.dropout == 1:
            raise InputError("adapt.dropout: 1 would hide every feature. Lower it.")
        # A sample picks its mask by its own random number, so that any number of ranks hides the same features.
        self._draws = torch.rand(_DROPOUT_MASKS, self.model.backbone.width)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> ConceptEmbeddingModel:
        bits = math.ceil(math.log2(spec.classes))
        enough = 2 * bits if spec.concepts else max(16, 6 * bits)
        discovered = max(0, enough - spec.concepts) if settings.discovered is None else settings.discovered
        if not spec.concepts + discovered:
            raise InputError("adapt.discovered is 0 and the source has no concept labels. Raise it, or give a table.")
        model = ConceptEmbeddingModel(spec, settings.embedding_size, discovered)
        model.backbone.requires_grad_(False)
        return model

    def streams(self) -> dict[StreamName, Need]:
        optional = Need(random_draws=2, optional=True)
        return {"source": Need(random_draws=2), "labelled": optional, "target": optional}

    def read_features(self, images: Mapping[str, ImageSet], features: Features) -> dict[str, Any]:
        found = from_first_rank(label_target(images, features, self.settings.strategy) if rank() == 0 else None)
        assert isinstance(found, TargetLabels)
        whitening = self.model.backbone.whitening
        assert whitening is not None
        device = whitening.centre.device
        if not self.keeps_whitening:
            whitening.centre.copy_(found.centre)
            whitening.matrix.copy_(found.matrix)
        # Where the target is the source's own domain, fitting the labelled images counts for more than reach.
        has_moved = found.evidence.get("distance", math.inf) >= Tuning.least_distance
        rate = self.settings.dropout / (1 if has_moved else 2)
        self.register_buffer("masks", ((self._draws >= rate) / (1 - rate)).to(device), persistent=False)
        discovered = len(self.model.concept_names) - self.spec.concepts
        self.register_buffer("kinds", found.kinds.to(device))
        self.register_buffer("weights", found.weights.to(device))
        self.register_buffer("kind_classes", found.classes.to(device))
        self.register_buffer("kind_concepts", F.pad(found.concepts.float(), (0, discovered), value=-1).to(device))
        if "target" not in images:
            return {}
        self.follows_probe = found.strategy == "probe" and has_moved and self.settings.lambda_probe > 0
        weight, bias = whitening.after(*found.probe)
        membership = F.one_hot(found.classes, self.spec.classes).float()
        for name, value in (("probe_weight", weight), ("probe_bias", bias), ("kinds_of_classes", membership)):
            self.register_buffer(name, value.to(device), persistent=False)
        _log.info("The target is labelled %s.", _SAID[found.strategy])
        return {"adaptation": {"strategy": found.strategy, **found.evidence}}

    def after_init(self, taken: list[str]) -> None:
        self.keeps_whitening = {"backbone.whitening", "embed"} <= set(taken)  # that head expects it

    def forward(self, batches: Batches, step: Step) -> Losses:
        settings, model = self.settings, self.model
        targets = [self._targets(name, batch) for name, batch in batches.items()]
        labels, truth, weights = map(torch.cat, zip(*targets, strict=True))
        features = model.backbone(torch.cat([batch.views["train"] for batch in batches.values()]))
        masks = (torch.cat([batch.random for batch in batches.values()]) * _DROPOUT_MASKS).long()
        code = model.embeddings(features * self.masks[masks[:, 0]])
        embedding, concept_logits = model.mix(code)
        logits = model.head(embedding)
        terms = {"class": self._class_loss(logits, labels, weights)}
        if self.spec.concepts:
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

    def _targets(self, stream: str, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's class, its concepts (-1 where unknown or discovered) and its weight."""
        if stream == "target":
            kinds = self.kinds[batch.index]
            return self.kind_classes[kinds], self.kind_concepts[kinds], self.weights[batch.index]
        given = batch.random[:, :0] if batch.concepts is None else batch.concepts
        truth = F.pad(given, (0, len(self.model.concept_names) - given.shape[1]), value=-1)
        return labels_of(batch), truth, torch.ones_like(batch.random[:, 0])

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
        with_true = answer(torch.where(truth >= 0, truth, concepts)) if self.spec.concepts else with_predicted
        swap = self._class_loss(with_true, labels[:, 0].long(), weights[:, 0].detach())
        # An image leaks into a few logits, which a mean over hundreds of classes would drown.
        return {"swap": swap, "leak": F.mse_loss(with_predicted, logits) * max(1, self.spec.classes / 32)}


def _from_other_images(columns: list[Tensor], streams: int) -> tuple[Tensor, ...]:
    """Each row gets its predecessor's, stream by stream, so that the pairs are the same on any number of ranks."""
    rows = torch.cat(columns, 1).unflatten(0, (streams, -1)).transpose(0, 1)
    return from_previous_row(rows).transpose(0, 1).flatten(0, 1).split([part.shape[1] for part in columns], 1)
