"""S+T: a plain classifier on the source and the few labelled target images; with no shots, source only."""

from trainer.config import PositiveInt, Section


class Settings(Section):
    head_width: PositiveInt = 512
    """Width of the layer before the cosine classifier."""
