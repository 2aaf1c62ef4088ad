"""One pass over a domain that keeps all that the diagnosis and the report need of it."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import Batch, ImageSet
from trainer.adaptation.kinds import fair_sample
from trainer.evaluation.outputs import Outputs
from trainer.features.store import image_keys
from trainer.models.classifier import Classifier, Prediction
from trainer.models.parts import part_model_in
from trainer.prediction.model import StoredModel

SAMPLE = 600
_LOOK_WIDTH = 128
_CODES, _CODES_OF_A_CLASS = 1200, (3, 20)


@dataclass(frozen=True)
class Domain:
    """The model's view of a sample of one domain."""

    images: ImageSet
    probabilities: np.ndarray
    concepts: np.ndarray
    features: np.ndarray
    ideal_probabilities: np.ndarray
    """With every known concept set to its true value; so are `ideal_features`."""
    ideal_features: np.ndarray


@dataclass(frozen=True)
class Survey:
    images: ImageSet
    outputs: Outputs
    looks: np.ndarray
    """Rows of length 1 that are close for images that look alike."""
    codes: Tensor
    """What `encode` gave for a few images of each predicted class."""
    places: np.ndarray | None
    """[N, K, 2], for a part model: where in its view each concept is strongest, across and down from 0 to 1."""
    sample: Domain
    """The first `SAMPLE` images, in more detail."""

    @property
    def predicted(self) -> np.ndarray:
        return self.outputs.probabilities.argmax(1)


def head_of(images: ImageSet, count: int) -> ImageSet:
    """A fair sample, whose own first rows are one too."""
    return fair_sample(images, count)


@torch.no_grad()
def survey(predictor: StoredModel, images: ImageSet) -> Survey:
    """`images` is numbered as the model is, and not empty."""
    model, rows, details, codes = predictor.model, [], [], []
    wanted, seen = np.clip(_CODES // len(predictor.class_names), *_CODES_OF_A_CLASS), Counter[int]()
    parts, places = part_model_in(model), []
    for batch in predictor.pass_over(images):
        given = batch.views["eval"]
        code = model.encode(given)
        own = model.decide(code)
        if seen.total() < SAMPLE:
            ideal = _with_true_concepts(model, code, own, batch)
            details.append((own.features, ideal.logits.softmax(1), ideal.features))
        # Stored features tell one object from another of its class, which a head has learned to forget.
        if parts:
            regions = parts.backbone.regions(given)
            places.append(regions.hearts.take_along_dim(parts.in_regions(regions).argmax(1)[..., None], 1).cpu())
        looks = _shortened(given[:, : model.first_backbone().width] if given.ndim == 2 else own.features)
        rows.append((own.logits.softmax(1).cpu(), own.concepts.cpu(), looks.cpu()))
        kept = []
        for row, label in enumerate(own.logits.argmax(1).tolist()):
            seen[label] += 1
            kept += [row] if seen[label] <= wanted else []
        codes.append(code[kept])
    probabilities, concepts, looks = (torch.cat(column) for column in zip(*rows, strict=True))
    outputs = Outputs(probabilities.numpy(), concepts.numpy())
    detailed = (torch.cat(column)[:SAMPLE].cpu().numpy() for column in zip(*details, strict=True))
    first = images.subset(np.arange(min(len(images), SAMPLE)))
    sample = Domain(first, outputs.probabilities[:SAMPLE], outputs.concepts[:SAMPLE], *detailed)
    unit = F.normalize(looks - looks.mean(0), dim=1).numpy()
    return Survey(images, outputs, unit, torch.cat(codes), torch.cat(places).numpy() if parts else None, sample)


def outputs_beside(predictor: StoredModel, images: ImageSet, known: Survey) -> Outputs:
    """The outputs for a set, such as the test set, that may share images with one that has been surveyed."""
    places = {key: row for row, key in enumerate(image_keys(known.images).tolist())}
    rows = np.array([places.get(key, -1) for key in image_keys(images).tolist()])
    outputs = Outputs(known.outputs.probabilities[rows], known.outputs.concepts[rows])
    if (new := rows < 0).any():
        others = predictor.outputs(images.subset(new))
        outputs.probabilities[new], outputs.concepts[new] = others.probabilities, others.concepts
    return outputs


def _with_true_concepts(model: Classifier, code: Tensor, own: Prediction, batch: Batch) -> Prediction:
    if not model.labelled_concepts or batch.concepts is None:
        return own
    truth = F.pad(batch.concepts, (0, own.concepts.shape[1] - model.labelled_concepts), value=-1)
    return model.decide(code, truth.clamp(min=0), truth >= 0)


def _shortened(features: Tensor) -> Tensor:
    """A random projection keeps the angles between rows."""
    directions = torch.randn(features.shape[1], _LOOK_WIDTH, generator=torch.Generator().manual_seed(0))
    return features @ directions.to(features)
