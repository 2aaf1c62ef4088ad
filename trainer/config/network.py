"""How the backbone is built, and how much of it learns."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from trainer.config.section import Section


class Network(Section):
    pretrained: bool = True
    """Start a timm or transformers backbone from its published weights."""
    batch_norm: Literal["per_rank", "synchronised", "frozen"] = "per_rank"
    """Whose statistics batch norm uses: the rank's batch, the global batch, or the stored ones."""
    frozen_layers: NonNegativeInt = 0
    """How many of the backbone's lowest layers (the stem, then its blocks) are not trained."""
    stored_features: bool = False
    """Freeze the whole backbone, and train on its stored features of the evaluation view. Nothing is augmented."""
    activation_checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    instance_norm: bool = False
    """Standardise every image by its own mean and spread in each channel."""
    mean: float | None = None
    """Mean subtracted from pixels in 0..1; the default is the backbone's own."""
    std: PositiveFloat | None = None
    """Spread that pixels are divided by; the default is the backbone's own."""
    weights: str | None = None
    """A file of your own weights for a timm backbone, in place of the published ones."""
    pooling: Literal["auto", "published", "hidden_state"] = "auto"
    """A transformers backbone's features: as its makers pool them, or from its last hidden state. auto is published
    for a new model, and otherwise what the model was trained with."""
    whitening: bool | None = None
    """End the backbone in the fixed linear map that adapt fits. By default a run has it if `init`'s model does."""
    inner_features: bool | None = None
    """Set what an inner block sees beside the pooled features, which makes a ViT's four times as wide. By default a
    new adapt run has them, and any other if `init`'s model does."""
    regions: bool | None = None
    """Store 16 regions of like patches with each image's features, for part concepts. That takes a ViT-S 12 kB more.
    By default a new adapt run has them, unless inner_features is false or adapt.parts is never."""

    @property
    def stored_pooling(self) -> Literal["published", "hidden_state"]:
        """What these settings mean in a stored run. Those that do not say were trained on the last hidden state."""
        return "published" if self.pooling == "published" else "hidden_state"
