"""Typed settings of a run. The text under each field is what `conceptshift train --help` shows."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from trainer.config.data import Data
from trainer.config.network import Network
from trainer.config.run import TEXT_MODEL, Config, Optim, section_name
from trainer.config.section import Section, Share
from trainer.config.views import ViewSection

__all__ = [
    "TEXT_MODEL",
    "Config",
    "Data",
    "Network",
    "NonNegativeFloat",
    "NonNegativeInt",
    "Optim",
    "PositiveFloat",
    "PositiveInt",
    "Section",
    "Share",
    "ViewSection",
    "section_name",
]
