"""The text half of a SigLIP or a CLIP, and the map from its image half's features into the same space."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.hub import MODEL_FILES, how_to_get, load_published, quiet_transformers, read_config, whole_model

_VOCABULARIES = ("tokenizer.json", "*.model", "vocab.json")
_TOKENISER_FILES = (*_VOCABULARIES, "tokenizer_config.json", "merges.txt", "*_tokens*.json")


class TextEncoder(nn.Module):
    """`setting` is what to call `name` in a message."""

    def __init__(self, name: str, setting: str = "text_model") -> None:
        super().__init__()
        try:
            with quiet_transformers():
                self.tokenise, whole = load_published(name, [*MODEL_FILES, *_TOKENISER_FILES], _load)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:300]
            raise InputError(f"{setting}: {name} could not be loaded ({cause}). {how_to_get(name, setting)}") from error
        config = whole.config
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
        return self.tokenise(text.lower(), verbose=False)["input_ids"]

    def forward(self, texts: Sequence[str]) -> Tensor:
        """[N, width], of length 1. Texts of more than `longest` tokens are cut."""
        # SigLIP reads its last position, and was trained on full padding without a mask.
        padding = "longest" if self.is_clip else "max_length"
        # All were trained on lower case, and SigLIP 2's published tokeniser leaves that to its caller.
        lowered = [text.lower() for text in texts]
        given = self.tokenise(lowered, padding=padding, truncation=True, max_length=self.longest)
        device = next(self.parameters()).device
        names = ("input_ids", "attention_mask") if self.is_clip else ("input_ids",)
        pooled = self.net(**{name: torch.tensor(given[name], device=device) for name in names}).pooler_output
        return F.normalize(self.text_projection(pooled), dim=1)

    def description(self) -> list[Any]:
        """All that decides the embeddings, beside the weights."""
        vocabulary = json.dumps(sorted(self.tokenise.get_vocab().items())).encode()
        sizes = (str(getattr(self.net.config, name)) for name in ("model_type", "num_attention_heads", "hidden_act"))
        keeps_case = self.tokenise("A")["input_ids"] != self.tokenise("a")["input_ids"]
        return [hashlib.sha256(vocabulary).hexdigest(), *sizes, *["lower case"] * keeps_case]


def _load(folder: Path) -> tuple[Any, Any]:
    import transformers

    if (kind := read_config(folder).model_type) not in ("siglip", "clip"):
        raise ValueError(f"it is a {kind}, not a SigLIP or a CLIP")
    # Without these, transformers makes a tokeniser that knows no word, or one of another kind.
    if not (folder / "tokenizer_config.json").is_file() or not any(any(folder.glob(f)) for f in _VOCABULARIES):
        raise FileNotFoundError("it lacks its tokeniser's files")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False), whole_model(folder)
