"""DANN: a discriminator on the features, whose gradient reaches the encoder reversed."""

from trainer.config import NonNegativeFloat, PositiveInt, Section


class Settings(Section):
    width: PositiveInt = 256
    """Width of the bottleneck that the classifier and the discriminator read."""
    discriminator_width: PositiveInt = 1024
    """Width of the discriminator's two hidden layers."""
    lambda_d: NonNegativeFloat = 1.0
    """The factor on the reversed gradient rises from 0 towards this."""
