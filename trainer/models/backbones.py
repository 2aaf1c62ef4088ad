"""Built-in, timm and transformers networks behind one interface: pixels in 0..1 to a feature vector."""

import importlib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential

from trainer.errors import InputError, import_extra, nearest
from trainer.models.small import BUILT_IN
from trainer.models.spec import ModelSpec
from trainer.models.whitening import Whitening

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, net: nn.Module, width: int, statistics: Sequence[Sequence[float]]) -> None:
        super().__init__()
        self.net, self.width = net, width
        self._compiled: Callable[[Backbone, Tensor], Tensor] | None = None
        self.pretrained = spec.network.pretrained
        self.instance_norm = spec.network.instance_norm
        self.whitening: Whitening | None = None
        for name, own, chosen in zip(("mean", "std"), statistics, (spec.network.mean, spec.network.std), strict=True):
            self.register_buffer(name, torch.tensor(own if chosen is None else [chosen] * 3).view(1, 3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Takes pixels [B, 3, S, S], or what `pooled` has made of them earlier, [B, width]."""
        features = images
        if images.ndim != 2:
            # Evaluation has other batch sizes and few calls, so compiling it would cost more than it saves.
            features = self._compiled(self, images) if self._compiled and self.training else self.pooled(images)
        return features if self.whitening is None else self.whitening(features)

    def pooled(self, images: Tensor) -> Tensor:
        return self.features(self._normalise(images))

    def compile_for_training(self) -> None:
        self._compiled = torch.compile(Backbone.pooled, dynamic=False)

    def feature_map(self, images: Tensor) -> Tensor:
        """[B, C, rows, columns]: the features before they are pooled."""
        unpooled = self._unpooled(self._normalise(images))
        if unpooled.ndim == 4:
            return unpooled
        side = math.isqrt(unpooled.shape[1])  # class and register tokens come first
        return unpooled[:, -(side**2) :].transpose(1, 2).unflatten(2, (side, side))

    def _normalise(self, images: Tensor) -> Tensor:
        if self.instance_norm:
            centred = images - images.mean((2, 3), keepdim=True, dtype=self.mean.dtype)
            return centred * (centred.square().mean((2, 3), keepdim=True) + 1e-4).rsqrt()
        return (images - self.mean) / self.std

    def _unpooled(self, normalised: Tensor) -> Tensor:
        """A map [B, C, rows, columns], or tokens [B, N, C]."""
        raise NotImplementedError

    def features(self, normalised: Tensor) -> Tensor:
        return self.net(normalised)

    @torch.no_grad()
    def check_image_size(self, spec: ModelSpec) -> int:
        """Returns the width of the features."""
        try:
            return self.eval()(torch.zeros(1, 3, spec.image_size, spec.image_size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise _wrong_size(spec, error) from error
        finally:
            self.train()

    def layers(self) -> list[list[nn.Parameter]]:
        """The parameters by depth, lowest first."""
        raise NotImplementedError

    def checkpoint_activations(self) -> None:
        raise NotImplementedError

    def architecture(self) -> dict[str, Any] | None:
        """See `ModelSpec.architecture`."""
        return None

    def description(self) -> list[Any]:
        """All that decides the features, beside the weights."""
        return [self.instance_norm, [type(module).__name__ for module in self.net.modules()]]


class BuiltIn(Backbone):
    net: nn.Sequential

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec, *BUILT_IN[spec.backbone](), ([0.5] * 3, [0.5] * 3))
        self.pretrained = False
        self.recompute = False

    def features(self, normalised: Tensor) -> Tensor:
        return self._unpooled(normalised).mean((2, 3))

    def _unpooled(self, normalised: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint_sequential(self.net, len(self.net), normalised, use_reentrant=False)
        return self.net(normalised)

    def layers(self) -> list[list[nn.Parameter]]:
        return [list(layer.parameters()) for layer in self.net]

    def checkpoint_activations(self) -> None:
        self.recompute = True


class Timm(Backbone):
    net: Any

    def __init__(self, spec: ModelSpec) -> None:
        import timm

        name = spec.backbone.removeprefix("timm/")
        if not timm.is_model(name):
            known = [*BUILT_IN, *timm.list_models()]
            raise InputError(f"backbone: {name!r} is not built in and not known to timm.{nearest(name, known)}")
        try:
            fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
            sized: dict[str, Any] = {"img_size": spec.image_size} if fixed_size else {}
            published = spec.network.pretrained and not spec.network.weights
            net: Any = timm.create_model(name, pretrained=published, num_classes=0, **sized)
        except Exception as error:  # The hub client raises many unrelated types.
            raise _unavailable(spec, error) from error
        width = getattr(net, "head_hidden_size", None) or net.num_features
        super().__init__(spec, net, width, (net.pretrained_cfg["mean"], net.pretrained_cfg["std"]))
        self.name = name.partition(".")[0]
        if spec.network.weights:
            self._load_own_weights(Path(spec.network.weights).expanduser())
            self.pretrained = True

    def _load_own_weights(self, file: Path) -> None:
        """All of the network must come from the file. Only a classifier in it is passed over."""
        from timm.models import load_state_dict

        if not file.is_file():
            raise InputError(f"network.weights: there is no file {file}. Check the path.")
        # A family's own filter renames older checkpoints' weights, and resizes a ViT's positions.
        adjust = getattr(importlib.import_module(type(self.net).__module__), "checkpoint_filter_fn", None)
        try:
            weights = load_state_dict(str(file), weights_only=True)
            missing, extra = self.net.load_state_dict(adjust(weights, self.net) if adjust else weights, strict=False)
        except Exception as error:  # torch, safetensors and the filters raise many unrelated types
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"network.weights: {file} does not load into {self.name} ({cause}).") from error
        classifier = self.net.pretrained_cfg.get("classifier") or ()
        extra = [
            name
            for name in extra
            if not name.startswith(classifier if isinstance(classifier, str) else tuple(classifier))
        ]
        if missing or extra:
            fault = f"lacks {missing[0]}" if missing else f"holds {extra[0]}, which that network lacks"
            raise InputError(f"network.weights: {file} is not for {self.name}: it {fault}. Check the backbone's name.")

    def description(self) -> list[Any]:
        return [*super().description(), self.name]

    def _unpooled(self, normalised: Tensor) -> Tensor:
        unpooled = self.net.forward_features(normalised)
        return unpooled.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", "") == "NHWC" else unpooled

    def layers(self) -> list[list[nn.Parameter]]:
        from timm.models import group_parameters

        if not hasattr(self.net, "group_matcher"):
            return [list(self.net.parameters())]
        groups = group_parameters(self.net, self.net.group_matcher(coarse=False), return_values=True)
        return [groups[depth] for depth in sorted(groups)]

    def checkpoint_activations(self) -> None:
        try:
            self.net.set_grad_checkpointing(True)
        except (AttributeError, AssertionError) as error:
            raise InputError("network.activation_checkpointing: timm has none for this backbone.") from error


class Transformers(Backbone):
    net: Any

    def __init__(self, spec: ModelSpec) -> None:
        transformers = import_extra("transformers", "transformers")
        transformers.utils.logging.disable_progress_bar()
        statistics: Sequence[Sequence[float]] = _IMAGENET
        try:
            if spec.architecture is not None:
                net = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**spec.architecture))
            elif spec.network.pretrained:
                net = transformers.AutoModel.from_pretrained(spec.backbone, use_safetensors=True, dtype=torch.float32)
                statistics = self._published_statistics(transformers, spec.backbone)
            else:
                net = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(spec.backbone))
        except (OSError, ValueError) as error:
            raise _unavailable(spec, error) from error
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


def _wrong_size(spec: ModelSpec, error: Exception) -> InputError:
    cause = str(error).strip().partition("\n")[0]
    return InputError(
        f"data.image_size: {spec.backbone} cannot take {spec.image_size} pixels ({cause}). Try a larger size."
    )


def _unavailable(spec: ModelSpec, error: Exception) -> InputError:
    name, cause = spec.backbone, str(error).strip().partition("\n")[0][:300]
    if Path(name).is_dir():
        mend = "The folder needs config.json and model.safetensors."
    elif _is_transformers(spec):
        folder = name.rpartition("/")[2]
        mend = (
            f"Check the name and the connection. Without a network, run `hf download {name} --local-dir {folder}` "
            f"on a machine that has one, copy the folder {folder} here, and add --backbone {folder}."
        )
    else:
        mend = (
            "Check the name and the connection. Without a network, fetch its model.safetensors from "
            "huggingface.co/timm on a machine that has one, and add --network.weights model.safetensors."
        )
    return InputError(
        f"backbone: {name} could not be loaded ({cause}). {mend} --network.pretrained false starts from random weights."
    )


def _is_transformers(spec: ModelSpec) -> bool:
    name = spec.backbone
    return (
        bool(spec.architecture) or ("/" in name and not name.startswith("timm/")) or Path(name, "config.json").is_file()
    )


def build_backbone(spec: ModelSpec) -> Backbone:
    name = spec.backbone
    backbone: Backbone
    if spec.network.weights and (name in BUILT_IN or _is_transformers(spec)):
        raise InputError(
            f"network.weights is for timm backbones, and {name} is not one. Give a model's folder as backbone."
        )
    if name in BUILT_IN:
        backbone = BuiltIn(spec)
    elif _is_transformers(spec):
        backbone = Transformers(spec)
    else:
        backbone = Timm(spec)
    if spec.network.whitening:
        backbone.whitening = Whitening(backbone.width)
    layers = backbone.layers()
    if spec.network.frozen_layers > len(layers):
        raise InputError(f"network.frozen_layers: {name} has only {len(layers)} layers.")
    for layer in layers[: spec.network.frozen_layers]:
        for parameter in layer:
            parameter.requires_grad_(False)
    if spec.network.activation_checkpointing:
        backbone.checkpoint_activations()
    return backbone
