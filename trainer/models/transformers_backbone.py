"""Any image model of transformers, from the hub or a folder."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.errors import InputError
from trainer.models.backbone import Backbone, unavailable
from trainer.models.hub import MODEL_FILES, how_to_get, load_published, quiet_transformers, read_config, whole_model
from trainer.models.spec import ModelSpec

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Transformers(Backbone):
    net: Any

    def __init__(self, spec: ModelSpec) -> None:
        import transformers

        statistics: Sequence[Sequence[float]] = _IMAGENET  # for random weights; stored ones bring their own
        try:
            with quiet_transformers():
                if spec.architecture is not None:
                    config = transformers.AutoConfig.for_model(**_naming_no_code(spec.architecture))
                    net = transformers.AutoModel.from_config(config, trust_remote_code=False)
                elif spec.network.pretrained:
                    statistics, net = load_published(
                        spec.backbone, MODEL_FILES, lambda folder: (_statistics(folder, spec), whole_model(folder))
                    )
                else:
                    config = load_published(spec.backbone, ["config.json"], read_config)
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
        for module in net.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.register_forward_pre_hook(_lay_keys_out_by_place)
        super().__init__(spec, net.train(), 0, statistics)
        self.resizes = "interpolate_pos_encoding" in self.arguments
        # A BERT-like pooler is a layer for a pretraining task, and most checkpoints leave it random.
        has_dense_pooler = hasattr(getattr(net, "pooler", None), "dense")
        self.uses_pooler = spec.network.pooling != "hidden_state" and not has_dense_pooler
        self.width = self.check_image_size(spec)
        if not spec.frozen:
            self._freeze_unused(spec.image_size)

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


def _statistics(folder: Path, spec: ModelSpec) -> Sequence[Sequence[float]]:
    """The mean and spread, for pixels in 0..1, that do what the makers' image processor does."""
    from transformers import ImageProcessingMixin

    if spec.network.instance_norm or None not in (spec.network.mean, spec.network.std):
        return _IMAGENET  # they are not used
    if timm_settings := getattr(read_config(folder), "pretrained_cfg", None):
        return timm_settings["mean"], timm_settings["std"]
    if not any(folder.glob("*processor_config.json")):
        raise FileNotFoundError("without its preprocessor_config.json, the mean and spread of its pixels are unknown")
    given, _ = ImageProcessingMixin.get_image_processor_dict(folder)
    if given.get("do_flip_channel_order"):
        raise ValueError("it takes its colours in the order blue, green, red; use timm's version of it")
    mean, std = (given.get("image_mean"), given.get("image_std")) if given.get("do_normalize", True) else (0.0, 1.0)
    if mean is None or std is None:
        raise ValueError("its preprocessor_config.json gives no image_mean and image_std")
    mean, std = np.broadcast_to(mean, 3), np.broadcast_to(std, 3)
    rescales = given.get("do_rescale", True)
    white = 255 * (given.get("rescale_factor", 1 / 255) if rescales else 1)
    mean = mean + bool(rescales and given.get("rescale_offset"))
    std = std * std if given.get("include_top") else std  # EfficientNet's divides twice
    return (mean / white).tolist(), (std / white).tolist()


def _lay_keys_out_by_place(_attention: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """SigLIP pools with torch's attention, which transposes its keys. In a CPU's bf16 that is 20 times as slow."""
    if len(given) != 3 or given[1] is not given[2] or not torch.is_autocast_enabled("cpu"):
        return given
    keys = given[1].transpose(0, 1).contiguous().transpose(0, 1)
    return given[0], keys, keys
