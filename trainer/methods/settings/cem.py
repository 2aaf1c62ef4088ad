"""A concept embedding model, with or without RandInt, trained on the source alone."""

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share


class Settings(Section):
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
    randint: Share = 0.25
    """Probability that a concept is replaced by its label throughout a batch; 0 is CEM without RandInt."""
