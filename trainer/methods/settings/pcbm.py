"""A post-hoc concept bottleneck: an SVM for each concept on a frozen backbone, then a sparse linear head."""

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section


class Settings(Section):
    examples: PositiveInt = 50
    """Source images with each concept, and as many without, that its SVM is fitted to."""
    svm_c: PositiveFloat = 0.1
    """The SVMs' C."""
    sparsity: NonNegativeFloat = 1e-5
    """Weight of the head's elastic net."""
    stored_features: bool = False
    """Read the evaluation view's features from the store, in place of running the backbone on training views."""
