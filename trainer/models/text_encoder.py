"""The text half of a SigLIP or a CLIP, and the map from its image half's features into the same space."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError, import_extra
from trainer.models.transformers_backbone import how_to_get


class TextEncoder(nn.Module):
    """`setting` is what to call `name` in a message."""

    def __init__(self, name: str, setting: str = "text_model") -> None:
        super().__init__()
        transformers = import_extra("transformers", "transformers")
        try:
            with _quiet(transformers):
                config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
                if config.model_type not in ("siglip", "clip"):
                    raise ValueError(f"it is a {config.model_type}, not a SigLIP or a CLIP")
                self.tokenise = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                whole = transformers.AutoModel.from_pretrained(
                    name, use_safetensors=True, dtype=torch.float32, trust_remote_code=False
                )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(f"{setting}: {name} could not be loaded ({cause}). {how_to_get(name, setting)}") from error
        self.is_clip = config.model_type == "clip"
        self.net = whole.text_model
        self.text_projection = whole.text_projection if self.is_clip else nn.Identity()
        self.image_projection = whole.visual_projection if self.is_clip else nn.Identity()
        """From the image half's features, pooled as published."""
        self.width: int = config.projection_dim if self.is_clip else self.net.head.out_features
        self.longest: int = config.text_config.max_position_embeddings
        self.image_size: int = config.vision_config.image_size
        self.scale = float(whole.logit_scale.detach().exp())
        """From cosines to logits."""
        self.eval().requires_grad_(False)

    def tokens(self, text: str) -> list[int]:
        return self.tokenise(text, verbose=False)["input_ids"]

    def forward(self, texts: Sequence[str]) -> Tensor:
        """[N, width], of length 1. Texts of more than `longest` tokens are cut."""
        # SigLIP reads its last position, and was trained on full padding without a mask.
        padding = "longest" if self.is_clip else "max_length"
        given = self.tokenise(list(texts), padding=padding, truncation=True, max_length=self.longest)
        device = next(self.parameters()).device
        names = ("input_ids", "attention_mask") if self.is_clip else ("input_ids",)
        pooled = self.net(**{name: torch.tensor(given[name], device=device) for name in names}).pooler_output
        return F.normalize(self.text_projection(pooled), dim=1)

    def description(self) -> list[Any]:
        """All that decides the embeddings, beside the weights."""
        vocabulary = json.dumps(sorted(self.tokenise.get_vocab().items())).encode()
        sizes = (str(getattr(self.net.config, name)) for name in ("model_type", "num_attention_heads", "hidden_act"))
        return [hashlib.sha256(vocabulary).hexdigest(), *sizes]


@contextlib.contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """SigLIP's published configuration draws warnings about token numbers that it never uses."""
    logging = transformers.utils.logging
    logging.disable_progress_bar()
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
