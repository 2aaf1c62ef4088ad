"""GH and GH++ on DANN: where the alignment and class gradients conflict, each is weighed anew."""

import functools
from typing import Literal

from trainer.config import NonNegativeFloat, PositiveInt, Section, Share
from trainer.methods.base import Step, Update
from trainer.methods.baselines.dann import Dann
from trainer.objectives.harmonisation import harmonised_weights


class Settings(Section):
    width: PositiveInt = 256
    """Width of the bottleneck that the classifier and the discriminator read."""
    discriminator_width: PositiveInt = 1024
    """Width of the discriminator's two hidden layers."""
    lambda_d: NonNegativeFloat = 1.0
    """The factor on the reversed gradient rises from 0 towards this."""
    variant: Literal["gh", "gh++"] = "gh"
    """gh makes each gradient square to the other; gh++ turns both until they are square."""
    kappa: Share = 0.5
    """The alignment gradient's share of gh++'s turn."""


class GradientHarmonization(Dann):
    def updates(self, step: Step) -> list[Update]:
        weigh = functools.partial(harmonised_weights, variant=self.settings.variant, kappa=self.settings.kappa)
        return [Update(self, self.parameters(), apart="discriminator", weigh=weigh)]
