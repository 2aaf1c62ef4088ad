"""CLIP or SigLIP zero-shot: the class whose prompt lies nearest to the image. Nothing is trained: one step will do."""

from collections.abc import Mapping

from torch import nn

from trainer.config import Section
from trainer.methods.base import Method, Need, Step, StreamName, Update
from trainer.models.backbones import build_backbone
from trainer.models.classifier import BlackBox
from trainer.models.clip import DEFAULT_CLIP, ZeroShotHead
from trainer.models.spec import ModelSpec


class Settings(Section):
    prompt: str = "an image of {}"
    """The class's name takes the place of {}."""
    stored_features: bool = False
    """Read the images' features from the store, which other runs on this backbone and view share."""


class ZeroShot(Method):
    auto_backbones = (DEFAULT_CLIP,) * 2
    auto_image_size = 224
    no_zero = "trains nothing, so there is no optimiser to divide"
    model: BlackBox

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.uses_stored_features = settings.stored_features
        assert isinstance(self.model.head, ZeroShotHead)
        self.model.head.read_prompts(spec, settings.prompt)

    @classmethod
    def build_model(cls, spec: ModelSpec, settings: Settings) -> BlackBox:
        backbone = build_backbone(spec).requires_grad_(False)
        return BlackBox(backbone, nn.Identity(), ZeroShotHead(backbone))

    def streams(self) -> dict[StreamName, Need]:
        return {"source": Need(views=())}  # it gives the class names

    def backbone_images(self, batch_sizes: Mapping[str, int]) -> int:
        return 0

    def updates(self, step: Step) -> list[Update]:
        return []
