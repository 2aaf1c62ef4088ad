"""A linear probe on stored features, as a method, so that a study can set it beside those on the same features."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn

from trainer.config import PositiveFloat, Section
from trainer.methods.base import Given, Method, Need, Step, StreamName, Update
from trainer.models.backbones import build_backbone
from trainer.models.classifier import BlackBox
from trainer.models.spec import ModelSpec
from trainer.models.whitening import Whitening


class Settings(Section):
    c: PositiveFloat = 30
    """scikit-learn's C, on features of length 1."""


class LinearProbe(Method):
    uses_stored_features = True
    model: BlackBox

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> BlackBox:
        backbone = build_backbone(spec)
        unit_length = Whitening(backbone.width)
        nn.init.eye_(unit_length.matrix)
        return BlackBox(backbone, unit_length, nn.Linear(backbone.width, spec.classes)).requires_grad_(False)

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(views=()), "labelled": Need(views=(), optional=True)}

    def prepare(self, given: Given) -> dict[str, Any]:
        images, features = given.images, given.features()
        sets, head = images.values(), self.model.head
        assert isinstance(head, nn.Linear)
        probe = LogisticRegression(C=self.settings.c, max_iter=500)
        rows = F.normalize(torch.cat([features(own) for own in sets]), dim=1)
        # The shots count as much as the source, as they do in a training step.
        weights = np.concatenate([np.full(len(own), len(rows) / len(own) / len(sets)) for own in sets])
        probe.fit(rows.cpu().numpy(), np.concatenate([own.labels for own in sets]), weights)
        # Of two classes, scikit-learn gives only the second's logit.
        for parameter, fitted in ((head.weight, probe.coef_), (head.bias, probe.intercept_)):
            parameter.zero_()[-len(fitted) :] = torch.from_numpy(fitted)
        return {}

    def updates(self, step: Step) -> list[Update]:
        return []
