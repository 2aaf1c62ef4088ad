"""CLIP zero-shot: the class whose prompt lies nearest to the image. Nothing is trained, so one step is enough."""

from trainer.config import Section


class Settings(Section):
    prompt: str = "an image of {}"
    """The class's name takes the place of {}."""
