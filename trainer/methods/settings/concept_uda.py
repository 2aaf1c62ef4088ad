"""Concept-based unsupervised domain adaptation with relaxed alignment (paper 1)."""

from typing import Literal

from trainer.config import NonNegativeFloat, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    embedding_size: PositiveInt = 64
    """Size of each concept's positive and negative embedding."""
    shared_scorer: bool = False
    """One scorer for all concepts, as in the paper's text. The authors' code has one for each."""
    discriminator_width: PositiveInt = 512
    """Width of the discriminator's two hidden layers."""
    discriminator_lr_scale: PositiveFloat = 1.0
    """The discriminator's rate over `optim.lr`: alpha_1 / alpha_2 of Algorithm 1. The authors' code has 1."""
    lambda_c: NonNegativeFloat = 5.0
    """Weight of the concept loss."""
    lambda_d: NonNegativeFloat = 0.1
    """Weight of alignment; 0 turns it off."""
    alignment: Literal["relaxed", "uniform", "uncapped"] = "relaxed"
    """The encoder works against the discriminator while its loss is under tau, under ln 2, or always."""
    tau: PositiveFloat = 0.6
    """The threshold of relaxed alignment; a discriminator at chance has the loss ln 2 = 0.693."""
    randint: Share = 0.0
    """Probability that a source concept is replaced by its label in training, as in concept embedding models."""
    lambda_swap: NonNegativeFloat = 0.0
    """Weight of the swap loss, which makes the class obey corrected concepts. It is not in the paper."""
    harmonise: Literal["none", "gh", "gh++"] = "none"
    """Weigh the alignment gradient and the others anew where they conflict. The paper leaves it as future work."""
