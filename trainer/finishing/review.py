"""Tidies the finished model's concepts, judges it and calibrates it: on the first rank, and by no test label."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import fair_sample, find_kinds, sample_size, some_of_each
from trainer.adaptation.labelled import nearest_kinds
from trainer.adaptation.space import Space
from trainer.adaptation.statistics import class_sums
from trainer.data.splits import Splits
from trainer.engine.feed import Feed
from trainer.evaluation.differences import differences
from trainer.evaluation.looks import Look, look
from trainer.evaluation.metrics import never_predicted, score
from trainer.evaluation.outputs import outputs_of
from trainer.evaluation.pruning import pruned
from trainer.evaluation.shortcuts import find_shortcuts
from trainer.methods.base import Method
from trainer.models.categories import with_one_value_a_column
from trainer.models.concept_embedding import ConceptEmbeddingModel
from trainer.storage.model import Description, rebuild_model
from trainer.storage.names import read_names
from trainer.trust.calibration import temperature_from_estimate
from trainer.trust.cross_validation import cross_validated
from trainer.trust.estimate import Estimate, Fit, with_labels
from trainer.trust.familiarity import Familiarity
from trainer.trust.grading import Situation
from trainer.trust.signals import kind_of_features, read_signals
from trainer.trust.verdict import FEWEST_IMAGES, judge

_log = logging.getLogger(__name__)
_FEWEST_OF_A_KIND = 10


@dataclass
class Findings:
    weights: dict[str, Tensor]
    situation: Situation
    familiarity: Familiarity | None = None
    adaptation: dict[str, Any] = field(default_factory=dict)
    never_predicted: list[str] = field(default_factory=list)
    dropped: dict[str, str | None] = field(default_factory=dict)
    shortcuts: dict[str, Any] | None = None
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
        description, findings, device = (
            self.description,
            Findings(weights, self._situation(adaptation)),
            self.feed.launch.device,
        )
        self.model = rebuild_model(description, weights, self.folder, description.method).to(device)
        source, kinds, classes = self._with_shots(*self._source())
        images = self.splits.target and fair_sample(self.splits.target, self.size)
        target = self._look(images) if images else None
        if may_change and self.method.prunes_concepts:
            self._prune(findings, source, target)
        if images and len(self.splits.source) and self.method.source_memory and (table := self.feed.features):
            own = self.splits.source
            own = own.subset(some_of_each(own.labels, own.content_ids, self.size, _FEWEST_OF_A_KIND))
            stored, labels = torch.cat([table.of(own), table.of(images)]), torch.tensor(own.labels, device=device)
            findings.shortcuts = find_shortcuts(self.model, stored, labels.long(), description.spec.class_names)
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
            estimate = self._judge(findings, source, kinds, classes, target)
            if images and len(self.splits.source):
                names = description.spec.class_names
                findings.adaptation["domains"] = differences(self.splits.source, images, answers.numpy(), names)
            if (
                may_change
                and estimate
                and findings.adaptation["verdict"] != "cannot tell"
                and self.model.logit_layers()
            ):
                description.temperature = temperature_from_estimate(target.logits.numpy(), estimate)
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
            recalled = F.pad(recalled, (0, self.model.first_backbone().regions_width))  # it has no regions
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

    def _judge(self, findings: Findings, source: Look, kinds: Tensor, classes: Tensor, target: Look) -> Estimate | None:
        method, count, estimate, labels = self.method, len(target.unit), None, 0
        if count >= FEWEST_IMAGES and len(kinds.unique()) > 1:
            widths, is_frozen = list(self.model.first_backbone().part_widths), findings.situation.is_frozen
            widths = widths if sum(widths) == source.unit.shape[1] else [source.unit.shape[1]]
            space, known = Space(source.unit, kinds, widths), self._known()
            ours, theirs = source.unit.split(widths, 1), target.unit.split(widths, 1)
            given = target.logits.argmax(1), method.target_hints(), known
            signals = read_signals(kind_of_features(space, is_frozen), ours, kinds, classes, theirs, *given)
            estimate, findings.adaptation = Fit().estimate(signals, count), {"signals": signals._asdict()}
            if known is not None and is_frozen:  # a trained backbone has seen every fold
                accuracy, labels = self._cross_validate(space, source.unit, classes[kinds], target, known)
                estimate = with_labels(estimate, accuracy, labels)
                findings.adaptation["cross_validated"] = {"accuracy": accuracy, "n": labels}
        reason = method.held_back() if self.feed.streams.keys() - {"source"} else "the method never saw the target"
        findings.adaptation |= judge(estimate, count, method.spec.classes, reason, findings.situation, labels)
        return estimate

    def _cross_validate(
        self, space: Space, rows: Tensor, labels: Tensor, target: Look, known: Tensor
    ) -> tuple[float, int]:
        """`rows` and their `labels` end with the labelled target images. Also returns how many of those it scored."""
        assert self.splits.labelled is not None
        shots, unit, teachers = (
            min(len(self.splits.labelled), self.size),
            target.unit,
            [*self.method.target_hints().values()],
        )
        if 2 * (known >= 0).sum() < shots:  # they lie outside the sample, where no teacher has answered
            unit, known, teachers = (
                torch.cat([unit[known < 0], rows[-shots:]]),
                torch.cat([known[known < 0], labels[-shots:]]),
                [],
            )
        accuracy = cross_validated(space, rows[:-shots], labels[:-shots], unit, target.logits, known, teachers)
        return accuracy, int((known >= 0).sum())

    def _situation(self, said: dict[str, Any]) -> Situation:
        method = self.method
        return Situation(
            is_frozen=not any(own.requires_grad for name, own in method.named_parameters() if "backbone." in name),
            has_labels=bool(self.splits.labelled),
            has_concepts=bool(method.spec.concepts),
            could_read_names=said.get("teachers") == ["probe"],
            source_accuracy=said.get("source_accuracy"),
        )
