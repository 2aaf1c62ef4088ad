"""GH and GH++ on DANN: where the alignment and class gradients conflict, each is weighed anew."""

from typing import Literal

from trainer.config import Share
from trainer.methods.settings import dann


class Settings(dann.Settings):
    variant: Literal["gh", "gh++"] = "gh"
    """gh makes each gradient square to the other; gh++ turns both until they are square."""
    kappa: Share = 0.5
    """The alignment gradient's share of gh++'s turn."""
