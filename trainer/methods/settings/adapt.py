"""A concept model on a frozen foundation backbone, with or without concept labels and target labels."""

import re
from typing import Any, Literal

from pydantic import field_validator, model_validator

from trainer.config import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, Section, Share


class Settings(Section):
    tune: Literal["auto", "always", "never"] = "auto"
    """Train a small network on the restyled source, as a teacher; auto does if the images are unlike web photos."""
    teacher_steps: PositiveInt = 300
    """Its steps, of 24 images each."""
    teacher_weights: str | None = None
    """A file of ResNet-18's weights for it, in place of the published ones."""
    shares: list[str] | None = None
    """The target's class shares or counts, if you know them, as in [healthy=9, faulty=1]. Other classes have none."""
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
    """Weight of the linear probe's answers around the target's images, if those are few."""
    lambda_contrast: NonNegativeFloat = 0.0
    """Weight of NT-Xent between two passes of an image with different dropout."""
    temperature: PositiveFloat = 0.5
    """Temperature of NT-Xent."""
    dropout: Share = 0.5
    """Share of features that each training pass hides. With much less, the head is worse than a probe on new images."""
    smoothing: Share = 0.05
    """Label smoothing."""

    @field_validator("shares")
    @classmethod
    def _are_shares(cls, given: list[str] | None) -> list[str] | None:
        for own in given or ():
            if not re.fullmatch(r".+=\s*\d{0,12}\.?\d+\s*", own):
                raise ValueError(f"{own[:100]!r} is not a class and a number, as in healthy=0.9")
        return given

    @model_validator(mode="before")
    @classmethod
    def _without_strategy(cls, values: Any) -> Any:
        """Stored runs name every setting, and so one that is gone. Their labels are in their checkpoints."""
        if isinstance(values, dict) and {"strategy", "smoothing", "dropout", "temperature"} <= values.keys():
            return {name: value for name, value in values.items() if name != "strategy"}
        return values
