"""DiSENN: SENN whose concepts are the posterior means of a beta-VAE, which is first trained alone."""

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share


class Settings(Section):
    concepts: PositiveInt | None = None
    """How many concepts to discover; the default is one per class."""
    beta: NonNegativeFloat = 4.0
    """Weight of the KL term once the classifier has joined; before that it is 1."""
    autoencoder_share: Share = 0.1
    """Share of the steps in which the VAE trains alone."""
    lambda_robustness: NonNegativeFloat = 1e-3
    """Weight of the Jacobian term."""
    robustness_every: PositiveInt = 1
    """Steps between Jacobian terms."""
