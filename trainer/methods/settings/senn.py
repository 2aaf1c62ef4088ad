"""SENN: concepts from an autoencoder, and relevances that must act as the classifier's local slope."""

from trainer.config import NonNegativeFloat, PositiveInt, Section


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    lambda_robustness: NonNegativeFloat = 1e-4
    """Weight of the Jacobian term."""
    robustness_every: PositiveInt = 1
    """Steps between Jacobian terms; paper 2 uses 10 with ResNet-34."""
    exact_jacobian: bool = False
    """One backward pass for each class, in place of one along random signs."""
    sparsity: NonNegativeFloat = 2e-5
    """Weight of the concepts' L1 norm, summed over the batch."""
