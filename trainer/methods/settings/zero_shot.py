"""CLIP or SigLIP zero-shot: the class whose prompt lies nearest to the image. Nothing is trained: one step will do."""

from trainer.config import Section


class Settings(Section):
    prompt: str = "an image of {}"
    """The class's name takes the place of {}."""
    stored_features: bool = False
    """Read the images' features from the store, which other runs on this backbone and view share."""
