"""BotCL: attention slots as concepts, on a backbone that is first trained as a plain classifier."""

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share


class Settings(Section):
    concepts: PositiveInt = 20
    """How many concepts to discover."""
    classifier_share: Share = 0.3
    """Share of the steps in which the backbone trains as a plain classifier."""
    frozen_share: Share = 0.5
    """Share of the backbone's layers, from the lowest, that no longer train after that."""
    lambda_retrieval: NonNegativeFloat = 0.1
    """Weight of the pull between classmates' concepts, and the push between others'."""
    lambda_quantisation: NonNegativeFloat = 0.1
    """Weight of the pull of each concept towards 0 or 1."""
    lambda_area: NonNegativeFloat = 0.1
    """Weight of the mean attention."""
    lambda_consistency: NonNegativeFloat = 0.05
    """Weight of the reward for a concept attending to like features in all its images."""
    lambda_distinctiveness: NonNegativeFloat = 0.01
    """Weight of the cosine between different concepts' features."""
