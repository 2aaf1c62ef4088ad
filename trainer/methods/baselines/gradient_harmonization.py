"""GH and GH++ on DANN: where the alignment and class gradients conflict, each is weighed anew."""

import functools
from typing import Literal

from trainer.config import Share
from trainer.methods.base import Step, Update
from trainer.methods.baselines import dann
from trainer.methods.baselines.dann import Dann
from trainer.objectives.harmonisation import harmonised_weights


class Settings(dann.Settings):
    variant: Literal["gh", "gh++"] = "gh"
    """gh makes each gradient square to the other; gh++ turns both until they are square."""
    kappa: Share = 0.5
    """The alignment gradient's share of gh++'s turn."""


class GradientHarmonization(Dann):
    def updates(self, step: Step) -> list[Update]:
        weigh = functools.partial(harmonised_weights, variant=self.settings.variant, kappa=self.settings.kappa)
        return [Update(self, self.parameters(), apart="discriminator", weigh=weigh)]
