"""A concept bottleneck model, trained jointly on the source alone."""

from trainer.config import NonNegativeFloat, Section


class Settings(Section):
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
