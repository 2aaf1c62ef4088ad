"""MCD: two heads learn to disagree on the target, and the backbone learns to make them agree."""

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share


class Settings(Section):
    width: PositiveInt = 1024
    """Width of each head's two hidden layers."""
    dropout: Share = 0.5
    """Dropout before each of them."""
    eta: NonNegativeFloat = 0.3
    """Weight of the discrepancy; published values are 0.3 for digits and 10 to 30 for photos."""
    balance: NonNegativeFloat = 0.03
    """Weight of the term that spreads the target's predictions over the classes."""
    backbone_updates: PositiveInt = 4
    """Updates of the backbone against the discrepancy in each step."""
