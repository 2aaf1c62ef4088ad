"""Classes and concepts from their names, on the features of a CLIP or SigLIP image backbone."""

import copy
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.backbones import Backbone, Transformers
from trainer.models.spec import ModelSpec
from trainer.models.text_encoder import TextEncoder

# OpenAI's ViT-B/32 is published only as a pickle, which transformers would have to get converted online.
DEFAULT_CLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
_SIGLIP = "google/siglip-base-patch16-224"
_ATTRIBUTE = re.compile(r"(?:has )?(.*?) ?\b(colou?r|pattern|shape|size|length)", re.IGNORECASE)


def prompts(template: str, class_names: tuple[str, ...]) -> list[str]:
    """`001.Black_footed_Albatross` is spoken as `Black footed Albatross`."""
    return [template.replace("{}", re.sub(r"^\d+\.(?=\D)", "", name).replace("_", " ")) for name in class_names]


def spoken_concept(name: str) -> str:
    """`has_wing_color::brown` is spoken as `brown wing`, and `coat::long` as `long coat`. A phrase stays as it is."""
    group, is_grouped, value = (part.strip() for part in name.replace("_", " ").partition("::"))
    if not is_grouped:
        return group
    value = re.sub(r" ?\(.*\)", "", value) or value
    thing, quality = found.groups() if (found := _ATTRIBUTE.fullmatch(group)) else (group.removeprefix("has "), "")
    if quality == "length":
        return f"{thing} length {value}".strip()
    if thing.casefold() in ("", "primary"):  # the quality is the whole object's
        return f"{value} {quality}"
    return value if thing.casefold() in value.casefold() else f"{value} {thing}"


def _is_clip(backbone: Backbone) -> bool:
    """Otherwise it is a SigLIP; anything else is refused."""
    kind = backbone.net.config.model_type if isinstance(backbone, Transformers) else None
    if kind not in ("clip_vision_model", "siglip_vision_model"):
        raise InputError(
            "backbone: classes and concepts from text need a transformers CLIP or SigLIP, by name or folder, "
            f"such as {DEFAULT_CLIP} or {_SIGLIP}."
        )
    return kind == "clip_vision_model"


def _text_half(spec: ModelSpec, template: str) -> TextEncoder:
    if "{}" not in template:
        raise InputError(f"The prompt {template!r} has no {{}} for the name. Add one.")
    if not spec.network.pretrained:
        raise InputError("Classes and concepts from text need the published weights. Leave network.pretrained on.")
    if spec.network.whitening:
        raise InputError("network.whitening would turn the images' features away from the texts'. Leave it out.")
    return TextEncoder(spec.backbone, "backbone")


def _embed(encoder: TextEncoder, texts: list[str]) -> Tensor:
    return torch.cat([encoder(texts[start : start + 32]) for start in range(0, len(texts), 32)])


def _needs_published_pooling() -> InputError:
    return InputError("network.pooling: these texts are compared with the published pooling's features. Leave it out.")


@torch.no_grad()
def concept_vectors(backbone: Backbone, spec: ModelSpec, template: str) -> Tensor:
    """[K, backbone.width] of length 1: the direction of each concept's name among the backbone's features."""
    is_clip = _is_clip(backbone)
    if not backbone.uses_pooler:
        raise _needs_published_pooling()
    encoder = _text_half(spec, template)
    texts = _embed(encoder, [template.replace("{}", spoken_concept(name)) for name in spec.concept_names])
    return F.normalize(texts @ encoder.image_projection.get_parameter("weight"), dim=1) if is_clip else texts


class ZeroShotHead(nn.Module):
    """Holds the prompts' embeddings, so a stored model needs no text encoder."""

    projection: Tensor
    """Empty for a SigLIP, whose features need none."""
    texts: Tensor
    """[classes, E], as long as the logit scale. SigLIP's bias is left out, since all classes share it."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.is_clip = _is_clip(backbone)
        if not self.is_clip and not backbone.uses_pooler:
            raise _needs_published_pooling()
        # The last hidden state lacks CLIP's final norm.
        net: Any = backbone.net
        self.norm: nn.Module = nn.Identity() if backbone.uses_pooler else copy.deepcopy(net.post_layernorm)
        self.register_buffer("projection", torch.empty(0))
        self.register_buffer("texts", torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored_sizes)
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        embeddings = F.linear(self.norm(features), self.projection) if self.is_clip else features
        return F.linear(F.normalize(embeddings, dim=1), self.texts)

    @torch.no_grad()
    def read_prompts(self, spec: ModelSpec, template: str) -> None:
        """Load the text half of the model that the backbone is the image half of, and embed each class's prompt."""
        encoder = _text_half(spec, template)
        self.texts = (_embed(encoder, prompts(template, spec.class_names)) * encoder.scale).to(self.texts)
        if self.is_clip:
            self.projection = encoder.image_projection.get_parameter("weight").to(self.projection, copy=True)


def _take_stored_sizes(head: ZeroShotHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in ("projection", "texts"):
        if prefix + name in state:
            setattr(head, name, getattr(head, name).new_empty(state[prefix + name].shape))
