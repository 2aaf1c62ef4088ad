"""Paper 1's naive combination: DANN with a concept head at its side, which the class does not read."""

from trainer.config import NonNegativeFloat
from trainer.methods.settings import dann


class Settings(dann.Settings):
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
