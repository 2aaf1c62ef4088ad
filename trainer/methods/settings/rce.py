"""Self-explaining concepts without concept labels: RCE + PCG + CCL (paper 2)."""

from typing import Literal

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    concept_dimension: PositiveInt = 1
    """Numbers per concept."""
    head_width: PositiveInt = 512
    """Hidden width of the aggregator A and the selection network T."""
    shared_backbone: bool = False
    """One backbone for the concept and relevance networks: cheaper, but not the paper's model."""
    omega_1: NonNegativeFloat = 0.8
    """Weight of A in the logits."""
    omega_2: NonNegativeFloat = 0.2
    """Weight of T in the logits."""
    sparsity: NonNegativeFloat = 1e-5
    """Weight of the concepts' L1 norm."""
    pcg: bool = True
    """Prototype grounding and the fidelity loss."""
    ccl: bool = True
    """Contrastive concept learning on two strong views."""
    separate_passes: bool = False
    """Each strong view takes a pass of its own, so CCL does not change the classifier's batch norm statistics."""
    beta: NonNegativeFloat = 0.5
    """Weight of PCG and CCL together."""
    lambda_grounding: NonNegativeFloat = 0.1
    """Weight of grounding, within beta."""
    lambda_fidelity: NonNegativeFloat = 0.1
    """Weight of fidelity, within beta."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    source_anchors: PositiveInt = 5
    """Source images per class in the prototype bank."""
    target_anchors: PositiveInt = 1
    """Labelled target images per class in the prototype bank."""
    mu: Share = 5 / 6
    """The source's share of a prototype."""
    bank: Literal["exact", "rolling", "literal"] = "exact"
    """Which prototypes a step refreshes: the batch's classes (the paper's result), a share in turn, or all."""
    rolling_share: Share = 0.05
    """Share of the classes that the rolling bank refreshes in a step; at least one."""
