"""CBM-AUC as paper 2 runs it: the classes serve as labelled concepts, beside a few of as many discovered ones."""

from trainer.config import NonNegativeFloat, PositiveInt, Section


class Settings(Section):
    width: PositiveInt = 512
    """Width of the discriminator; the relevance network's layers have twice, once and half this."""
    lambda_match: NonNegativeFloat = 0.5
    """Weight of the discriminator, which tells whether concepts and features are of the same image."""
    lambda_robustness: NonNegativeFloat = 1e-3
    """Weight of SENN's Jacobian term, taken with respect to the features."""
