"""Passes over whole sets, with their labels: scores, intervention curves and prototypes."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from data_shards import Batch, ImageSet, eval_batches, open_images
from data_shards.file_search import is_image_name
from data_shards.holding import pack_held
from data_shards.layout import AUTOMATIC, Layout
from data_shards.progress import progress
from trainer.data.splits import settle_overlap, warn_of_foreign_concepts
from trainer.errors import InputError
from trainer.evaluation.interventions import intervention_curves
from trainer.evaluation.metrics import score
from trainer.evaluation.outputs import Outputs, outputs_of
from trainer.evaluation.prototypes import Prototype, Strongest
from trainer.features.table import FeaturePass, FeatureTable
from trainer.prediction.answers import Images
from trainer.prediction.opened import OpenedModel

BATCH_SIZE = 64
_log = logging.getLogger(__name__)


class Scoring(OpenedModel):
    def evaluate(self, images: Images) -> dict[str, Any]:
        """The scores of metrics.json, on the images that have a class label. A method's `own_scores` need its run."""
        images = self.image_set(images)
        warn_of_foreign_concepts(images, self.description.spec.concept_names)
        images, overlap = self.scorable(images)
        return score(self.outputs(images), images, self.model) | overlap

    def intervention_curves(self, images: Images) -> dict[str, Any]:
        """Class and concept accuracy as more and more concepts are set to their true values."""
        images, _ = self.scorable(self.image_set(images))
        if not (self.model.class_reads_concepts and self.model.labelled_concepts and (images.concepts >= 0).any()):
            raise InputError("Interventions need a model with labelled concepts, and images with concept labels.")
        return intervention_curves(self.model, self.pass_over(images), self.description.spec.concept_groups)

    @torch.no_grad()
    def prototypes(self, images: Images, count: int = 5) -> dict[str, list[Prototype]]:
        """For each concept, the images that show it most strongly. Memory does not grow with the set."""
        images = self.image_set(images)
        strongest = Strongest(count, len(self.concept_names))
        for batch in self.pass_over(images):
            strongest.add(self.model(batch.views["eval"]).concepts.cpu().numpy(), batch.index.cpu().numpy())
        return dict(zip(self.concept_names, strongest.prototypes(images), strict=True))

    def scorable(self, images: ImageSet) -> tuple[ImageSet, dict[str, int]]:
        """The labelled images that may be scored, and counts of those among them that trained the model."""
        images = self.aligned(images)
        images = images.subset(np.flatnonzero(images.labels >= 0))
        if not len(images):
            raise InputError(f"{images.title} has no class labels to score against. Use `predict` for such images.")
        few_shot = np.array(self.description.few_shot_images, np.uint64)
        if self.description.few_shot_count > len(few_shot):
            _log.warning(
                "%d labelled target images trained or chose this model, and only its run's folder knows which. If they "
                "are among these, the scores are too high: give the whole run, or other images.",
                self.description.few_shot_count,
            )
        source = np.frombuffer(self.description.source_images, np.uint64)
        return settle_overlap(images, few_shot, self.description.drop_few_shot_images, source)

    def image_set(self, images: Images, layout: Layout = AUTOMATIC, **options: Any) -> ImageSet:
        """Opens anything that `pack` reads, with the options of `open_images`, or images that the program holds."""
        if isinstance(images, ImageSet):
            return images.converted(self.description.conversion)
        specs = [images] if isinstance(images, str | os.PathLike) else images
        if not _names_sets(specs):
            specs = [pack_held(images, conversion=self.description.conversion)]
        layout = layout.knowing(self.class_names)  # so that a table's NA or -1 can be one of them
        conversion = self.description.conversion
        return open_images([os.fspath(spec) for spec in specs], layout=layout, conversion=conversion, **options)

    def aligned(self, images: ImageSet) -> ImageSet:
        """The set, numbered as this model's classes and labelled concepts are."""
        return self.image_set(images).aligned_to(self.class_names, self.description.spec.concept_names)

    @torch.no_grad()
    def outputs(self, images: ImageSet) -> Outputs:
        return outputs_of(self.model, self.pass_over(images))

    def pass_over(self, images: ImageSet) -> Iterator[Batch]:
        """A model that was trained on stored features reads and fills the same store."""
        images = self.image_set(images)
        if self.description.stored_features and len(images):
            table = FeatureTable(self.model.first_backbone(), self.view, [images], FeaturePass(self.device))
            batches = table.batches(images, BATCH_SIZE)
        else:
            batches = eval_batches(images, self.view, BATCH_SIZE, device=self.device)
        with progress("images", len(images)) as advance:
            for batch in batches:
                yield batch
                advance(len(batch))


def _names_sets(specs: Any) -> bool:
    return isinstance(specs, list | tuple) and all(
        isinstance(spec, str | os.PathLike) and not is_image_name(os.fspath(spec)) for spec in specs
    )
