"""Any image model of transformers, from the hub or a folder."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.errors import InputError, import_extra
from trainer.models.backbone import Backbone, unavailable
from trainer.models.spec import ModelSpec

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Transformers(Backbone):
    net: Any

    def __init__(self, spec: ModelSpec) -> None:
        transformers = import_extra("transformers", "transformers")
        transformers.utils.logging.disable_progress_bar()
        statistics: Sequence[Sequence[float]] = _IMAGENET
        try:
            if spec.architecture is not None:
                config = transformers.AutoConfig.for_model(**_naming_no_code(spec.architecture))
                net = transformers.AutoModel.from_config(config, trust_remote_code=False)
            elif spec.network.pretrained:
                net = transformers.AutoModel.from_pretrained(
                    spec.backbone, use_safetensors=True, dtype=torch.float32, trust_remote_code=False
                )
                statistics = self._published_statistics(transformers, spec.backbone)
            else:
                config = transformers.AutoConfig.from_pretrained(spec.backbone, trust_remote_code=False)
                net = transformers.AutoModel.from_config(config, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise unavailable(spec, error, how_to_get(spec.backbone)) from error
        net = getattr(net, "vision_model", net)
        self.arguments = inspect.signature(net.forward).parameters.keys() - {"kwargs"}
        required = [p.name for p in inspect.signature(net.forward).parameters.values() if p.default is p.empty]
        if "pixel_values" not in self.arguments or set(required) - {"pixel_values", "kwargs"}:
            raise InputError(f"backbone: {spec.backbone} is not an image model that takes pixels alone.")
        if hasattr(net.config, "mask_ratio"):  # masking is for its pretraining
            net.config.mask_ratio = 0.0
        super().__init__(spec, net.train(), 0, statistics)
        self.resizes = "interpolate_pos_encoding" in self.arguments
        # A BERT-like pooler is a layer for a pretraining task, and most checkpoints leave it random.
        has_dense_pooler = hasattr(getattr(net, "pooler", None), "dense")
        self.uses_pooler = spec.network.pooling != "hidden_state" and not has_dense_pooler
        self.width = self.check_image_size(spec)
        if not spec.frozen:
            self._freeze_unused(spec.image_size)

    @staticmethod
    def _published_statistics(transformers: Any, name: str) -> Sequence[Sequence[float]]:
        try:
            processor, _ = transformers.ImageProcessingMixin.get_image_processor_dict(name)
            return processor["image_mean"], processor["image_std"]
        except (OSError, KeyError):
            return _IMAGENET

    def _freeze_unused(self, size: int) -> None:
        """Poolers and mask tokens never get a gradient, and DDP would wait for one."""
        parameters = list(self.net.parameters())
        with torch.enable_grad():
            self.net.eval()
            gradients = torch.autograd.grad(self(torch.zeros(1, 3, size, size)).sum(), parameters, allow_unused=True)
            self.net.train()
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def _outputs(self, normalised: Tensor) -> Any:
        extra: dict[str, Any] = {"interpolate_pos_encoding": True} if self.resizes else {}
        if "noise" in self.arguments:  # a masked autoencoder sorts its patches by this, and would shuffle them
            patches = (normalised.shape[2] // self.net.config.patch_size) ** 2
            extra["noise"] = torch.arange(patches, device=normalised.device).float().expand(normalised.shape[0], -1)
        return self.net(pixel_values=normalised, **extra)

    def _unpooled(self, normalised: Tensor) -> Tensor:
        return self._outputs(normalised).last_hidden_state

    def features(self, normalised: Tensor) -> Tensor:
        outputs = self._outputs(normalised)
        hidden = outputs.last_hidden_state
        for name in ("pooler_output", "cls_token_value") if self.uses_pooler else ():
            if (pooled := outputs.get(name)) is not None:
                return pooled.flatten(1)
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        embeddings = getattr(self.net, "embeddings", None)
        has_class_token = hasattr(embeddings, "cls_token") or hasattr(embeddings, "class_embedding")
        return hidden[:, 0] if has_class_token else hidden.mean(1)

    def description(self) -> list[Any]:
        """Without the names of classes, which the library changes between releases."""
        sizes = ("model_type", "num_attention_heads", "hidden_act", "layer_norm_eps")
        return [self.instance_norm, self.uses_pooler, *(str(getattr(self.net.config, name, None)) for name in sizes)]

    def layers(self) -> list[list[nn.Parameter]]:
        groups: list[list[nn.Parameter]] = []
        block = None
        for name, parameter in self.net.named_parameters():
            found = re.match(r".*?\b(layers?|blocks)\.\d+", name)
            here = found[0] if found else ""
            if here != block:
                groups.append([])
                block = here
            groups[-1].append(parameter)
        return groups

    def checkpoint_activations(self) -> None:
        if not self.net.supports_gradient_checkpointing:
            raise InputError("network.activation_checkpointing: transformers has none for this backbone.")
        if hasattr(self.net, "activation_checkpointing_enable"):  # its name from transformers 5 on
            self.net.activation_checkpointing_enable()
        else:
            self.net.gradient_checkpointing_enable({"use_reentrant": False})

    def architecture(self) -> dict[str, Any]:
        return {key: value for key, value in self.net.config.to_dict().items() if key != "_name_or_path"}


def _naming_no_code(settings: dict[str, Any]) -> dict[str, Any]:
    """A stored model may be a stranger's, and through these keys transformers would fetch classes or kernels."""
    return {
        key: _naming_no_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "auto_map" and "_implementation" not in str(key)
    }


def how_to_get(name: str, setting: str = "backbone") -> str:
    if Path(name).is_dir():
        return "The folder needs config.json and model.safetensors."
    folder = name.rpartition("/")[2]
    return (
        f"Check the name and the connection. Without a network, run `hf download {name} --local-dir {folder}` "
        f"on a machine that has one, copy the folder {folder} here, and add --{setting} {folder}."
    )
