"""SRDC: clusters the target, in the classifier's output and around learned centres, held in shape by the source."""

from trainer.config import PositiveInt, Section, Share


class Settings(Section):
    width: PositiveInt = 512
    """Width of the bottleneck."""
    epochs: PositiveInt = 20
    """How many times in a run both domains are embedded and the target is clustered."""
    beta: Share = 1.0
    """After the first epoch, the share of the auxiliary distribution in the target's labels; the rest is k-means'."""
    source_sample: PositiveInt = 20_000
    """The source's class means come from at most this many images."""
