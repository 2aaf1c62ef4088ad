"""For photos: a concept model on a frozen foundation backbone, with or without concept labels and target labels."""

from typing import Literal

from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    strategy: Literal["auto", "probe", "centres", "even_centres", "neighbours", "clusters", "all_classes"] = "auto"
    """How boldly the target is labelled; auto takes the boldest way that the target's neighbour graph supports."""
    class_names: Literal["auto", "always", "never"] = "auto"
    """Let `text_model` read the class names as a second teacher; auto does if that works on the labelled images."""
    discovered: NonNegativeInt | None = None
    """Concepts to discover beside the labelled ones; by default as many as it takes to tell the classes apart."""
    grouped: bool = True
    """Discovered concepts are what groups of similar classes share. Otherwise training alone shapes them."""
    embedding_size: PositiveInt = 16
    """Size of each concept's positive and negative embedding."""
    lambda_c: NonNegativeFloat = 2.0
    """Weight of the concept loss."""
    lambda_swap: NonNegativeFloat = 1.0
    """Weight of the swap loss, which makes the class follow from the concepts."""
    lambda_leak: NonNegativeFloat = 1.0
    """Weight of the leak loss: two images that are given the same concepts get the same logits."""
    lambda_probe: NonNegativeFloat = 3.0
    """Weight of the linear probe's answers around the target's images, where the strategy is the probe."""
    lambda_contrast: NonNegativeFloat = 0.0
    """Weight of NT-Xent between two passes of an image with different dropout."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    dropout: Share = 0.5
    """Share of features that each training pass hides. With much less, the head is worse than a probe on new images."""
    smoothing: Share = 0.05
    """Label smoothing."""
