"""CLIP's zero-shot classifier, on the features of a CLIP image backbone."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError, import_extra
from trainer.models.backbones import Backbone, Transformers
from trainer.models.spec import ModelSpec

# OpenAI's ViT-B/32 is published only as a pickle, which transformers would have to get converted online.
DEFAULT_CLIP = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"


def prompts(template: str, class_names: tuple[str, ...]) -> list[str]:
    """`001.Black_footed_Albatross` is spoken as `Black footed Albatross`."""
    return [template.replace("{}", re.sub(r"^\d+\.(?=\D)", "", name).replace("_", " ")) for name in class_names]


class ZeroShotHead(nn.Module):
    """Holds the prompts' embeddings, so a stored model needs no text encoder."""

    projection: Tensor
    texts: Tensor
    """[classes, E], as long as CLIP's logit scale."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        if not isinstance(backbone, Transformers) or backbone.net.config.model_type != "clip_vision_model":
            raise InputError(
                f"backbone: zero-shot labels need a transformers CLIP, by name or folder, such as {DEFAULT_CLIP}."
            )
        # The last hidden state lacks CLIP's final norm.
        self.norm = (
            nn.Identity() if backbone.uses_pooler else nn.LayerNorm(backbone.width, backbone.net.config.layer_norm_eps)
        )
        self.register_buffer("projection", torch.empty(0))
        self.register_buffer("texts", torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored_sizes)
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(F.linear(self.norm(features), self.projection), dim=1), self.texts)

    @torch.no_grad()
    def read_prompts(self, spec: ModelSpec, template: str) -> None:
        """Load the whole CLIP that the backbone is the image half of, and embed a prompt for each class."""
        if "{}" not in template:
            raise InputError(f"The prompt {template!r} has no {{}} for the class's name. Add one.")
        if not spec.network.pretrained:
            raise InputError("Zero-shot labels need CLIP's published weights. Leave network.pretrained on.")
        transformers = import_extra("transformers", "transformers")
        try:
            clip = transformers.CLIPModel.from_pretrained(spec.backbone, use_safetensors=True, dtype=torch.float32)
            tokenise = transformers.AutoTokenizer.from_pretrained(spec.backbone, trust_remote_code=False)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"backbone: the text half of {spec.backbone} could not be loaded ({cause}).") from error
        texts, longest = prompts(template, spec.class_names), clip.config.text_config.max_position_embeddings
        tokens = tokenise(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        pooled = clip.text_model(input_ids=tokens["input_ids"], attention_mask=tokens["attention_mask"]).pooler_output
        self.norm.load_state_dict(clip.vision_model.post_layernorm.state_dict(), strict=False)
        self.projection = clip.visual_projection.weight.to(self.projection, copy=True)
        self.texts = (F.normalize(clip.text_projection(pooled), dim=1) * clip.logit_scale.exp()).to(self.texts)


def _take_stored_sizes(head: ZeroShotHead, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in ("projection", "texts"):
        if prefix + name in state:
            setattr(head, name, getattr(head, name).new_empty(state[prefix + name].shape))
