"""CONDA: a post-hoc concept bottleneck whose concepts and head then adapt to pseudo-labelled target batches."""

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    examples: PositiveInt = 50
    """Source images with each concept, and as many without, that its SVM is fitted to."""
    svm_c: PositiveFloat = 0.1
    """The SVMs' C."""
    concept_prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "a photo of {}": each concept's vector is this text's, not an SVM's."""
    sparsity: NonNegativeFloat = 2e-3
    """Weight of the head's elastic net on the source."""
    source_share: Share = 0.8
    """Share of the steps that train the head and the probe on the source; the rest adapt."""
    stage_updates: PositiveInt = 20
    """Updates in each of the three stages, for every target batch."""
    residual_concepts: PositiveInt = 5
    """How many concepts the third stage adds."""
    prompt: str | None = None
    """With a CLIP or SigLIP backbone, such as "an image of {}": zero-shot labels replace the probe's where surer."""
    stored_features: bool = False
    """Read the evaluation view's features from the store, in place of running the backbone on training views."""
