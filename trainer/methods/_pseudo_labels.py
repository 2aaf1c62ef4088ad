"""Chooses `adapt`'s teachers and the features that it labels by, and labels the target."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.class_names import Names
from trainer.adaptation.kinds import fair_sample, sample_size
from trainer.adaptation.labelled import Features, Labelled, read_labelled
from trainer.adaptation.labelling import Hints, Teacher
from trainer.adaptation.resolution import Resolution
from trainer.adaptation.shortcuts import contradicts
from trainer.adaptation.space import Space
from trainer.adaptation.target_labels import TargetLabels, label_target
from trainer.collectives import from_first_rank, rank
from trainer.methods._sample import Sample
from trainer.methods._teacher import SmallTeacher, why_not_tune
from trainer.methods.base import Given
from trainer.models.backbone import Backbone
from trainer.models.erasure import Erasure


class PseudoLabels(NamedTuple):
    found: TargetLabels
    space: Space
    """Of the images as they are, which the head will see."""
    hints: dict[str, Hints]
    """Each teacher's, on the sample that the run is judged by."""
    facts: dict[str, Any]
    """For metrics.json."""


class Labeller:
    """All ranks make it together, with `adapt`'s settings."""

    def __init__(self, given: Given, settings: Any, backbone: Backbone, erasure: Erasure) -> None:
        self.given, self.settings, self.backbone, self.erasure = given, settings, backbone, erasure
        self.images = given.images

    def features(self, images: ImageSet) -> Tensor:
        """The pooled ones, without what has been removed."""
        return self._pooled(self.given.features()(images))

    def label(self, labelled: Labelled, names: Names, shares: Tensor | None, class_count: int) -> PseudoLabels:
        target, space = self.images["target"], Space(labelled.source, labelled.source_kinds, labelled.widths)
        is_far, classes = from_first_rank(space.is_far), torch.from_numpy(labelled.kinds.classes)
        teachers = {"names": names.teacher} if names.teacher else {}
        facts: dict[str, Any] = {"class_names": names.facts}
        if reason := self._why_not_tune(is_far):
            facts["tuned"] = {"used": False, "said": f"No network was tuned: {reason}."}
        else:
            teachers["tuned"], facts["tuned"] = self._tuned_teacher()
        # On web photos the backbone goes by meaning, and more detail only helps it.
        if is_far and "source" in self.images and (resolution := self._shared_resolution()):
            found = self._label_at(resolution, list(teachers.values()), shares)
            facts["resolution"] = resolution.pixels
        else:
            found = label_target(labelled, space, target, self.features, list(teachers.values()), shares)
        if is_far and self._follows_the_surround(classes[found.kinds], class_count):
            # Inner blocks and the tuned teacher did well on the source by its backgrounds, and not by being far.
            space, teachers = Space(labelled.source, labelled.source_kinds, labelled.widths, True), {}
            said = {"used": False, "said": "Its answers followed the images' surroundings."}
            facts = {"class_names": names.facts, "tuned": said, "surroundings_mislead": True}
            found = label_target(labelled, space, target, self.features, (), shares)
        if "source" in self.images:
            kinds = labelled.source_kinds
            facts["source_accuracy"] = space.held_out_accuracy(labelled.source, kinds, classes.to(kinds))
        facts |= {"teachers": ["probe", *teachers], "distance": found.distance, "part_weights": space.weights.tolist()}
        facts |= {"trust_in_source": found.trust} if labelled.shots else {}
        sample = fair_sample(target, sample_size(class_count))
        return PseudoLabels(found, space, {name: teacher(sample) for name, teacher in teachers.items()}, facts)

    def _pooled(self, stored: Tensor) -> Tensor:
        return self.erasure(stored[:, : self.backbone.width])

    def _why_not_tune(self, is_far: bool) -> str | None:
        if len(self.erasure.directions):
            return "it would learn what was removed"
        return why_not_tune(self.images, self.settings.tune, is_far)

    def _tuned_teacher(self) -> tuple[Teacher, dict[str, Any]]:
        names = [name for name in ("target", "labelled") if name in self.images]
        target = ImageSet.joined([self.images[name].without_labels() for name in names])
        with torch.random.fork_rng(devices=[]):
            teacher = SmallTeacher(self.images["source"], target, self.settings)
            features = self.given.teach(teacher, target)
        return lambda some: teacher.hints(features(some)), teacher.facts()

    def _shared_resolution(self) -> Resolution | None:
        return Resolution.shared_by(self.images["source"], self.images["target"], self.given.view)

    def _label_at(self, resolution: Resolution, teachers: list[Teacher], shares: Tensor | None) -> TargetLabels:
        def shrunk(images: ImageSet, pixels: int) -> Features:
            stored = self.given.shrunk(images, pixels)
            return lambda some: self._pooled(stored(some))

        def coarse(images: ImageSet) -> Features:
            return resolution.features(images, self.features, shrunk)

        target = self.images["target"]
        labelled = read_labelled(self.images, lambda some: coarse(some)(some), self.backbone.part_widths)
        space = Space(labelled.source, labelled.source_kinds, labelled.widths)
        found = label_target(labelled, space, target, coarse(target), teachers, shares)
        return found._replace(probe=None) if resolution.is_finer(target).any() else found

    def _follows_the_surround(self, labels: Tensor, class_count: int) -> bool:
        if not self.backbone.finder or self.images.keys() != {"source", "target"}:
            return False
        sample = Sample.of(self.images, self.given.features(), self.backbone)
        subject = sample.subject_classes() if rank() == 0 else None
        own = labels[sample.target_rows].to(sample.stored.device)
        return from_first_rank(subject is not None and contradicts(own, subject, class_count))
