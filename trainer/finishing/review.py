"""Tidies the finished model's concepts, judges it and calibrates it: on the first rank, and by no target label."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import fair_sample, find_kinds, sample_size, some_of_each
from trainer.adaptation.labelled import nearest_kinds
from trainer.adaptation.statistics import class_sums
from trainer.data.splits import Splits
from trainer.engine.feed import Feed
from trainer.evaluation.differences import differences
from trainer.evaluation.looks import Look, look
from trainer.evaluation.metrics import never_predicted, score
from trainer.evaluation.outputs import outputs_of
from trainer.evaluation.pruning import pruned
from trainer.methods.base import Method
from trainer.models.categories import with_one_value_a_column
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.storage.model import Description, rebuild_model
from trainer.storage.names import read_names
from trainer.trust.calibration import temperature_for
from trainer.trust.familiarity import Familiarity
from trainer.trust.signs import read_signs
from trainer.trust.verdict import FEWEST_IMAGES, Situation, judge

_log = logging.getLogger(__name__)
_FEWEST_OF_A_KIND, _MOST_SURE = 10, 0.995


@dataclass
class Findings:
    weights: dict[str, Tensor]
    familiarity: Familiarity | None = None
    adaptation: dict[str, Any] = field(default_factory=dict)
    never_predicted: list[str] = field(default_factory=list)
    dropped: dict[str, str | None] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    """Those on the test set that the review has changed."""


class Review:
    def __init__(self, method: Method, feed: Feed, splits: Splits, description: Description, folder: Path) -> None:
        """`description` gets the temperature and the dropped concepts."""
        self.method, self.feed, self.splits, self.description, self.folder = method, feed, splits, description, folder
        self.size = sample_size(method.spec.classes)

    @torch.no_grad()
    def of(self, weights: dict[str, Tensor], may_change: bool, adaptation: dict[str, Any]) -> Findings:
        """`adaptation` is what the method has said of it."""
        description, findings, device = self.description, Findings(weights), self.feed.launch.device
        self.model = rebuild_model(description, weights, self.folder, description.method).to(device)
        source, kinds, classes = self._with_shots(*self._source())
        images = self.splits.target and fair_sample(self.splits.target, self.size)
        target = self._look(images) if images else None
        if may_change and self.method.prunes_concepts:
            self._prune(findings, source, target)
        self.model = with_one_value_a_column(self.model, list(description.categories.values()))
        is_changed = bool(findings.dropped or description.categories)
        if images and is_changed:
            target = self._look(images)
        seen = target or Look(*(part[:0] for part in source))
        answers, count = seen.logits.argmax(1), self.method.spec.classes
        ids = np.concatenate([own.content_ids for own in (self.splits.source, self.splits.labelled, images) if own])
        findings.familiarity = Familiarity.of(source.unit, classes[kinds], seen.unit, answers, count, ids)
        if target:
            findings.never_predicted = never_predicted(target.logits.numpy(), description.spec.class_names)
            findings.adaptation = self._judge(source, kinds, classes, target, adaptation)
            if images and len(self.splits.source):
                names = description.spec.class_names
                findings.adaptation["domains"] = differences(self.splits.source, images, answers.numpy(), names)
            if may_change and findings.adaptation["verdict"] != "cannot tell" and self.model.logit_layers():
                aim = min(findings.adaptation["estimated_accuracy"], _MOST_SURE)
                description.temperature = temperature_for(target.logits.numpy(), max(aim, 1.2 / count))
                self.model.divide_logits(description.temperature)
        if (test := self.splits.test) and (is_changed or description.temperature != 1):
            outputs = outputs_of(self.model, self.feed.pass_over(test, self.feed.eval_view, across_ranks=False))
            scores = score(outputs, test, self.model)
            findings.scores = scores if is_changed else {"calibration_error": scores["calibration_error"]}
        return findings

    def _look(self, images: ImageSet) -> Look:
        batches = self.feed.pass_over(images.without_labels(), self.feed.eval_view, across_ranks=False)
        return look(self.model, (batch.views["eval"] for batch in batches))

    def _source(self) -> tuple[Look, Tensor, Tensor]:
        """A sample of the source, or of the memory of it, with each row's kind and each kind's class."""
        source, memory = self.splits.source, self.method.source_memory
        if not len(source):
            assert memory is not None
            recalled, kinds = memory.recall()
            return look(self.model, recalled.to(self.feed.launch.device).split(1024)), kinds, memory.classes
        found = find_kinds(source.labels, source.concepts)
        rows = some_of_each(found.of_images, source.content_ids, self.size, _FEWEST_OF_A_KIND)
        return self._look(source.subset(rows)), torch.tensor(found.of_images[rows]), torch.tensor(found.classes)

    def _with_shots(self, source: Look, kinds: Tensor, classes: Tensor) -> tuple[Look, Tensor, Tensor]:
        """The labelled target images join the source, so that what they put right does not count against the model."""
        if not (labelled := self.splits.labelled):
            return source, kinds, classes
        labelled = fair_sample(labelled, self.size)
        shots, labels = self._look(labelled), labelled.labels
        of_kinds = np.append(classes.numpy(), np.setdiff1d(labels, classes))
        own = nearest_kinds(shots.unit, labels, class_sums(source.unit, kinds, len(of_kinds)), of_kinds)
        return Look(*map(torch.cat, zip(source, shots, strict=True))), torch.cat([kinds, own]), torch.tensor(of_kinds)

    def _known(self) -> Tensor | None:
        """The labels that the user gave to the target's sample, or -1."""
        if not (labelled := self.splits.labelled) or not self.splits.target:
            return None
        labels = dict(zip(labelled.content_ids, labelled.labels.tolist(), strict=True))
        return torch.tensor([labels.get(own, -1) for own in fair_sample(self.splits.target, self.size).content_ids])

    def _prune(self, findings: Findings, source: Look, target: Look | None) -> None:
        assert isinstance(self.model, ConceptEmbeddingModel)
        features = torch.cat([source.features, *([target.features] if target else [])]).to(self.feed.launch.device)
        self.model, findings.dropped = pruned(self.model, features, read_names(self.folder))
        if findings.dropped:
            dead = sum(twin is None for twin in findings.dropped.values())
            _log.info(
                "Of the discovered concepts, %d duplicates are merged and %d dead ones dropped.",
                len(findings.dropped) - dead,
                dead,
            )
            self.description.dropped_concepts = list(self.model.dropped_concepts)
            state = self.model.state_dict().items()
            changed = {name: value.cpu().clone() for name, value in state if not name.startswith("backbone.")}
            findings.weights = findings.weights | changed

    def _judge(
        self, source: Look, kinds: Tensor, classes: Tensor, target: Look, said: dict[str, Any]
    ) -> dict[str, Any]:
        method, count, signs = self.method, len(target.unit), None
        if count >= FEWEST_IMAGES and len(kinds.unique()) > 1:
            answers, hints = target.logits.argmax(1), method.target_hints()
            signs = read_signs(source.unit, kinds, classes, target.unit, answers, hints, self._known())
        held_back = method.held_back() if self.feed.streams.keys() - {"source"} else "the method never saw the target"
        frozen = not any(weight.requires_grad for name, weight in method.named_parameters() if "backbone." in name)
        taught_by = said.get("teachers", [])
        had = Situation(
            bool(self.splits.labelled), bool(method.spec.concepts), taught_by == ["probe"], said.get("source_accuracy")
        )
        return judge(signs, frozen, count, method.spec.classes, held_back, had)
