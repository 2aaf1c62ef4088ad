"""A post-hoc concept bottleneck: an SVM or a text for each concept on a frozen backbone, then a sparse linear head."""

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section


class Settings(Section):
    examples: PositiveInt = 50
    """Source images with each concept, and as many without, that its SVM is fitted to."""
    svm_c: PositiveFloat = 0.1
    """The SVMs' C."""
    concept_prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "a photo of {}": each concept's vector is this text's, not an SVM's."""
    sparsity: NonNegativeFloat = 1e-5
    """Weight of the head's elastic net."""
    stored_features: bool = False
    """Read the evaluation view's features from the store, in place of running the backbone on training views."""
