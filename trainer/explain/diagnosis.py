"""Did the model adapt? Measures that need no target label."""

from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.model_selection import cross_val_score

from data_shards import ImageSet
from trainer.errors import InputError
from trainer.evaluation.metrics import collapse_warning
from trainer.explain.survey import SAMPLE, Domain, head_of, survey
from trainer.prediction.model import StoredModel

FEWEST_IMAGES = 10


@dataclass(frozen=True)
class Diagnosis:
    source: Domain
    target: Domain
    source_error_with_true_concepts: float | None
    concept_error: float | None
    """The mean Euclidean distance between predicted and true source concepts."""
    divergence: float | None
    """Proxy A-distance, from 0 (alike) to 2 (always told apart), of the ideal source from the target."""
    warning: str | None


def diagnose(predictor: StoredModel, source: ImageSet, target: ImageSet) -> Diagnosis:
    """The terms of paper 1's Theorem 3.1 that can be estimated, on up to `SAMPLE` images of each domain."""
    source = predictor.aligned(source)
    source = source.subset(source.labels >= 0)
    if not len(source):
        raise InputError(f"{source.title} has no class labels. Give the labelled source images.")
    ours, theirs = look_at(predictor, source), look_at(predictor, predictor.aligned(target.without_labels()))
    return compare(predictor, ours, theirs, source.labels)


def compare(predictor: StoredModel, ours: Domain, theirs: Domain, source_labels: np.ndarray) -> Diagnosis:
    """The diagnosis from samples of the source and the target that have been looked at."""
    truth = ours.images.concepts
    source_error = concept_error = None
    if predictor.model.labelled_concepts and (truth >= 0).any():
        source_error = float((ours.ideal_probabilities.argmax(1) != ours.images.labels).mean())
        differences = np.where(truth >= 0, ours.concepts[:, : truth.shape[1]] - truth, 0)
        concept_error = float(np.linalg.norm(differences, axis=1).mean())
    divergence = proxy_distance(ours.ideal_features, theirs.features)
    warning = collapse_warning(theirs.probabilities, source_labels, predictor.class_names)
    return Diagnosis(ours, theirs, source_error, concept_error, divergence, warning)


def look_at(predictor: StoredModel, images: ImageSet) -> Domain:
    return survey(predictor, head_of(images, SAMPLE)).sample


def proxy_distance(first: np.ndarray, second: np.ndarray) -> float | None:
    """2 * (1 - 2 * error) of a linear classifier that tells the two apart, on held-out folds of equal counts."""
    count = min(len(first), len(second))
    if count < FEWEST_IMAGES:
        return None
    features, domains = np.concatenate([first[:count], second[:count]]), np.repeat([0, 1], count)
    # One scale for all directions keeps the classifier's slope bounded, as the theorem assumes. Standardising each
    # would blow up faint traces of the domain that no head relies on, and every model would score nearly 2.
    features = _reduced(features, 64)
    features = (features - features.mean(0)) / max(np.sqrt(features.var(0).sum()), 1e-12)
    accuracy = cross_val_score(LogisticRegression(max_iter=500), features, domains, cv=5).mean()
    return max(0.0, float(4 * accuracy - 2))


def map_points(diagnosis: Diagnosis) -> tuple[np.ndarray, np.ndarray] | None:
    """Both domains' features in one t-SNE plane."""
    features = np.concatenate([diagnosis.source.features, diagnosis.target.features])
    if len(features) < FEWEST_IMAGES or np.ptp(features, axis=0).max() == 0:
        return None
    start = "pca" if features.shape[1] > 1 else "random"
    embedding = TSNE(perplexity=min(30, len(features) // 4), init=start, angle=0.8, random_state=0)  # wide is quick
    points = embedding.fit_transform(_reduced(features, 32))
    return points[: len(diagnosis.source.features)], points[len(diagnosis.source.features) :]


def _reduced(features: np.ndarray, dimensions: int) -> np.ndarray:
    return PCA(dimensions, random_state=0).fit_transform(features) if min(features.shape) > dimensions else features
