"""Any network of timm, with its published weights or a file of the user's."""

import importlib
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer.errors import InputError, nearest
from trainer.models.backbone import Backbone, unavailable
from trainer.models.hub import cached_file, how_to_get
from trainer.models.small import BUILT_IN
from trainer.models.spec import ModelSpec

_WITHOUT_A_NETWORK = (
    "Check the name and the connection. Without a network, fetch its model.safetensors from "
    "huggingface.co/timm on a machine that has one, and add --network.weights model.safetensors."
)


class Timm(Backbone):
    net: Any

    def __init__(self, spec: ModelSpec) -> None:
        import timm

        name = spec.backbone.removeprefix("timm/")
        if not timm.is_model(name):
            if Path(name).expanduser().is_dir():
                raise InputError(f"backbone: the folder {name} has no config.json. {how_to_get(name)}")
            known = [*BUILT_IN, *timm.list_models()]
            raise InputError(
                f"backbone: {name!r} is not built in, not known to timm and not a folder.{nearest(name, known)}"
            )
        published = spec.network.pretrained and not spec.network.weights
        loads = spec.architecture is None  # otherwise stored weights follow
        if loads and spec.network.weights and None in (spec.network.mean, spec.network.std):
            _check_one_normalisation(name)
        try:
            settings = timm.get_pretrained_cfg(name)
            options: dict[str, Any] = {"img_size": spec.image_size} if settings and settings.fixed_input_size else {}
            if published and loads and (file := _cached_weights(settings)):
                options["pretrained_cfg_overlay"] = {"file": str(file), "custom_load": file.suffix == ".npz"}
            net: Any = timm.create_model(name, pretrained=published and loads, num_classes=0, **options)
        except Exception as error:  # The hub client raises many unrelated types.
            raise unavailable(spec, error, _WITHOUT_A_NETWORK) from error
        width = getattr(net, "head_hidden_size", None) or net.num_features
        super().__init__(spec, net, width, (net.pretrained_cfg["mean"], net.pretrained_cfg["std"]))
        self.name = name.partition(".")[0]
        if published:
            self.published_weights = ".".join(filter(None, [self.name, net.pretrained_cfg.get("tag")]))
        if spec.network.weights:
            self.pretrained = True
            if loads:
                self._load_own_weights(Path(spec.network.weights).expanduser())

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


def _cached_weights(settings: Any) -> Path | None:
    """The file that timm would take, after asking the hub whether it has changed."""
    if not settings or not settings.hf_hub_id:
        return None
    named = settings.hf_hub_filename or "pytorch_model.bin"
    files = named.replace("pytorch_model.bin", "model.safetensors"), named.replace(".bin", ".safetensors"), named
    return next(filter(None, (cached_file(settings.hf_hub_id, file) for file in files)), None)


def _check_one_normalisation(name: str) -> None:
    """A file of weights does not say what its pixels were divided by, so the name has to."""
    import timm

    tagged = [] if "." in name else timm.list_pretrained(f"{name}.*")
    kinds = {(own.mean, own.std): tag for tag in reversed(tagged) if (own := timm.get_pretrained_cfg(tag))}
    if len(kinds) > 1:
        raise InputError(
            f"network.weights: the published forms of {name} normalise pixels differently. As backbone, name the one "
            f"that yours comes from, such as {' or '.join(kinds.values())}, or give --network.mean and --network.std."
        )
