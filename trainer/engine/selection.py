"""Evaluates during training, and chooses the model without test labels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_shards import ImageSet
from trainer.adaptation.kinds import fair_sample
from trainer.config import Config
from trainer.data.splits import Splits
from trainer.engine.feed import Feed
from trainer.engine.stepper import Stepper
from trainer.evaluation.criteria import choose
from trainer.evaluation.metrics import collapse_warning, information, score
from trainer.evaluation.outputs import Outputs, Samples, outputs_of
from trainer.methods.base import Method
from trainer.models.batch_norm import share_statistics

_UNLABELLED_SAMPLE, _SOURCE_SAMPLE = 2000, 256


class Selection:
    def __init__(self, config: Config, stepper: Stepper, splits: Splits, feed: Feed) -> None:
        self.config, self.stepper, self.feed = config, stepper, feed
        self.test_name = "development" if splits.test_is_development else "target"
        named = {
            self.test_name: splits.test,
            "validation": splits.validation,
            "source_validation": splits.source_validation,
        }
        self.labelled_sets = {name: images for name, images in named.items() if images is not None}
        self.unlabelled = splits.target and fair_sample(splits.target, _UNLABELLED_SAMPLE)
        if self.unlabelled:  # pictures name the predicted classes
            self.unlabelled = self.unlabelled.aligned_to(splits.source.class_names, ())
        self.source, memory = splits.source, stepper.method.source_memory
        recalled = not len(self.source) and memory
        self.source_labels = (
            recalled.classes.repeat_interleave(recalled.counts).numpy() if recalled else self.source.labels
        )
        self.history: list[dict[str, Any]] = []
        self.weights: dict[str, Tensor] = {}
        """The chosen model's, on the first rank, unless the choice is simply the last."""

    @property
    def chosen(self) -> dict[str, Any]:
        return choose(self.history, self.config.select)

    @property
    def out_of_patience(self) -> bool:
        patience = self.config.patience
        return bool(patience and self.history) and all(scores is not self.chosen for scores in self.history[-patience:])

    def forget_test_scores(self) -> None:
        """The test set is not the one that earlier evaluations scored."""
        for scores in self.history:
            scores.pop(self.test_name, None)

    def evaluate(self, step: int) -> tuple[dict[str, Any], Samples]:
        """All ranks call it and get the same scores, and some of each domain's outputs to draw."""
        method = self.stepper.method
        share_statistics(method.model)
        method.model.eval()
        scores: dict[str, Any] = {"step": step}
        samples: Samples = {}
        for name, images in self.labelled_sets.items():
            scores[name] = self._scores(images)
        if self.unlabelled is not None:
            samples["target"] = self.unlabelled, self._outputs(self.unlabelled)
            probabilities = samples["target"][1].probabilities
            shares = np.bincount(probabilities.argmax(1)) / len(probabilities)
            scores["unlabelled_target"] = {
                "information": information(probabilities),
                "largest_class_share": float(shares.max()),
                "warning": collapse_warning(probabilities, self.source_labels, self.source.class_names),
            }
        if method.model.concept_names and len(self.source):
            shown = fair_sample(self.source, _SOURCE_SAMPLE)
            samples = {"source": (shown, self._outputs(shown))} | samples
        method.train()
        self.history.append(scores)
        if self.config.select != "last" and self.chosen is scores:
            self.weights = self.stepper.weights(method.model)
        return scores, samples

    def _scores(self, images: ImageSet) -> dict[str, Any]:
        method, outputs = self.stepper.method, self._outputs(images)
        scores = score(outputs, images, method.model)
        if type(method).own_scores is not Method.own_scores:
            concepts, labels = torch.from_numpy(outputs.concepts), torch.tensor(images.labels).long()
            scores |= self.stepper.without_gradients(lambda: method.own_scores(concepts, labels))
        return scores

    def _outputs(self, images: ImageSet) -> Outputs:
        model = self.stepper.method.model
        return outputs_of(
            # In float32, so that the scores are those of the stored model.
            lambda pixels: self.stepper.without_gradients(lambda: model(pixels)),
            self.feed.pass_over(images, self.feed.eval_view),
            across_ranks=True,
        )
