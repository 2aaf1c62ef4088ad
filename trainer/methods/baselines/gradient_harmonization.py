"""GH and GH++ on DANN: where the alignment and class gradients conflict, each is weighed anew."""

import functools

from trainer.methods.base import Step, Update
from trainer.methods.baselines.dann import Dann
from trainer.methods.settings.gradient_harmonization import Settings as Settings
from trainer.objectives.harmonisation import harmonised_weights


class GradientHarmonization(Dann):
    def updates(self, step: Step) -> list[Update]:
        weigh = functools.partial(harmonised_weights, variant=self.settings.variant, kappa=self.settings.kappa)
        return [Update(self, self.parameters(), apart="discriminator", weigh=weigh)]
