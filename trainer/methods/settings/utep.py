"""UTEP: DANN that attends to the images its discriminator is unsure of, and takes pseudo-labels from the others."""

from trainer.config import NonNegativeFloat, PositiveInt, Share
from trainer.methods.settings import dann


class Settings(dann.Settings):
    dropout: Share = 0.5
    """The discriminator's dropout, by which its uncertainty is measured."""
    epochs: PositiveInt = 20
    """Parts of a run; before each but the first, every image's uncertainty is measured."""
    lambda_bias: NonNegativeFloat = 0.4
    """The weight of the squared variance rises from 0 towards this."""
