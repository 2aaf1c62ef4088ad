"""The `init` setting, and the other settings that a run takes over from the model that it goes on from."""

import logging
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from data_shards import Conversion, ImageSet
from trainer.adaptation.source_memory import SourceMemory
from trainer.config import Config
from trainer.errors import InputError
from trainer.methods import is_users_method, method_class
from trainer.methods.base import Method
from trainer.models import concept_embedding
from trainer.models.backbones import Backbone
from trainer.models.classifier import Classifier
from trainer.models.spec import ModelSpec
from trainer.storage.checkpoint_files import newest_notes
from trainer.storage.extras import MEMORY, read_extra
from trainer.storage.model import DESCRIPTION, Description, find_model, read_description, read_weights, rebuild_model
from trainer.storage.run_folder import stored_config

State = dict[str, Tensor]
_ANY_BACKBONE = "*"
_log = logging.getLogger(__name__)


def with_inherited_settings(config: Config) -> Config:
    """Settles what was left open and must suit existing weights: the run's own if it has begun, or else `init`'s."""
    config = config.model_copy(deep=True)
    network, earlier = config.network, stored_config(Path(config.run_dir))
    if earlier is not None:
        before = earlier.network
        if config.backbone == "auto":  # what that means may have changed since
            config.backbone = earlier.backbone
        if config.init:
            _fill_in(config, earlier.backbone, earlier.data.image_size)
            config.options |= {name: earlier.options.get(name) for name in _open_sizes(config)}
    elif config.init:
        folder = _model_folder(config.init)
        description = read_description(folder)
        before = description.spec.network
        _fill_in(config, description.spec.backbone, description.spec.image_size)
        if config.backbone != description.spec.backbone:
            before = None
    else:
        before = None
    if network.pooling == "auto":
        network.pooling = before.stored_pooling if before else "published"
    if network.inner_features is None:
        is_new = earlier is None and before is None and method_class(config.method).likes_inner_features
        network.inner_features = before.inner_features if before else is_new or None
    if network.regions is None and method_class(config.method).likes_inner_features:
        is_wanted = network.inner_features and config.options.get("parts") != "never"
        network.regions = before.regions if before else is_wanted or None
    if network.whitening is None and before and config.init:
        network.whitening = before.whitening
    if not config.data.source:  # the memory of the source fits only these features, and the head only this size
        description = read_description(_model_folder(config.init or ""))
        config.views.eval, network.instance_norm = description.view, description.spec.network.instance_norm
        config.options |= {name: size for name, size in description.settings.items() if name == concept_embedding.WIDTH}
        config.text_model = description.text_model or config.text_model  # whose trial on the source is remembered
    return config


def inherit_sizes(config: Config, source: ImageSet) -> None:
    """A new run takes the sizes that were left open from `init`, if that head suits its classes and concepts."""
    if config.options.get("without"):  # its head is another
        return
    if config.init and _open_sizes(config) and stored_config(Path(config.run_dir)) is None:
        folder = _model_folder(config.init)
        description = read_description(folder)
        spec = description.spec
        if (spec.class_names, spec.concept_names) == (source.class_names, source.concept_names):
            sizes = concept_embedding.sizes_in(read_weights(folder, description), spec)
            config.options |= {name: sizes.get(name) for name in _open_sizes(config)}


def _open_sizes(config: Config) -> list[str]:
    return [name for name in concept_embedding.SIZES if config.options.get(name, 0) is None]


def absent_source(config: Config) -> ModelSpec | None:
    """For a run without source images: the model that it goes on from, which names the classes and concepts."""
    if config.data.source:
        return None
    spec = read_description(_model_folder(config.init or "")).spec
    if initial_memory(config) is None:
        raise InputError(
            f"init: {config.init} keeps no memory of its source, as only a finished adapt run does. "
            "Give the labelled images with --data.source."
        )
    if (config.backbone, config.data.image_size) != (spec.backbone, spec.image_size):
        raise InputError(
            f"init: without data.source, the backbone must stay {spec.backbone} at {spec.image_size} pixels."
        )
    return spec


def inherited_conversion(config: Config) -> Conversion:
    """Deep images keep the scale and the bands that `init`'s model was trained on."""
    if not config.init:
        return Conversion()
    if begun := newest_notes(Path(config.run_dir)).get("model"):  # `init` may be gone by now
        return Description.model_validate(begun).conversion
    return read_description(_model_folder(config.init)).conversion


def initial_memory(config: Config) -> SourceMemory | None:
    folder = _model_folder(config.init or "")
    if config.data.source and not (folder / MEMORY).exists():
        return None
    tensors = read_extra(folder, read_description(folder), MEMORY)
    return SourceMemory(*(tensors[name] for name in SourceMemory._fields)) if tensors else None


def initial_model(config: Config, spec: ModelSpec) -> Classifier | None:
    """`init`'s model as it was trained, if it has this method, these classes and concepts, and these features."""
    folder = _model_folder(config.init or "")
    description = read_description(folder).model_copy(update={"temperature": 1.0})
    ours, theirs = (
        (own.backbone, own.image_size, own.network.inner_features, own.class_names, own.concept_names)
        for own in (spec, description.spec)
    )
    if (description.method, theirs) != (config.method, ours):
        return None
    return rebuild_model(description, read_weights(folder, description), folder / DESCRIPTION, description.method)


def _fill_in(config: Config, backbone: str, image_size: Any) -> None:
    if config.backbone == "auto":
        config.backbone = backbone
    if config.data.image_size == "auto":
        config.data.image_size = image_size


def _model_folder(init: str) -> Path:
    try:
        return find_model(Path(init).expanduser())
    except InputError as error:
        raise InputError(f"init: {error}") from None


def take_initial_weights(method: Method, config: Config) -> dict[str, Any]:
    """Copies each part of `init`'s model that fits as a whole. Returns what was taken and what was not."""
    assert config.init is not None
    folder = _model_folder(config.init)
    description = read_description(folder)
    spec, theirs, taken, left = description.spec, _their_parts(folder, description, method, config), [], {}
    same_names = (spec.class_names, spec.concept_names) == (method.spec.class_names, method.spec.concept_names)
    for name, part in _parts(method.model).items():
        weights = theirs.get(name) or (theirs.get(_ANY_BACKBONE) if isinstance(part, Backbone) else None)
        if not weights:
            left[name] = "it has no such part"
        elif not isinstance(part, Backbone) and not same_names:
            left[name] = "its classes or concepts are others"
        elif misfit := _misfit(weights, _own_state(part.state_dict())):
            left[name] = misfit
        else:
            part.load_state_dict(weights, strict=False)
            taken.append(name)
    keeps_parts = description.method == config.method and same_names and config.options.get("parts") != "never"
    loses_parts = spec.parts is not None and not keeps_parts and spec.class_names == method.spec.class_names
    if loses_parts and len(read_weights(folder, description)["erasure.bias"]):
        raise InputError(
            f"init: {config.init} was edited, and this run would learn the removed concepts again. "
            "Go on with adapt, the same concept table and part concepts, or start from the run before the edit."
        )
    if spec.parts is not None and keeps_parts:  # the method takes the rest
        left = {name: reason for name, reason in left.items() if name.startswith("backbone")}
    reasons = "; ".join(f"{name} ({reason})" for name, reason in left.items())
    if not taken:
        raise InputError(f"init: nothing of {config.init}, a {spec.backbone} model, fits this run: {reasons}.")
    if method.spec.architecture is not None and any(isinstance(_parts(method.model)[name], Backbone) for name in left):
        raise InputError(f"init: the backbone of {config.init} does not fit this run: {reasons}.")
    _log.info("Took from %s: %s.%s", config.init, ", ".join(taken), f" Starting anew: {reasons}." if left else "")
    if spec.parts is not None and description.method != config.method:
        _log.warning("Only adapt can go on from part concepts. To keep the head, train init with --adapt.parts never.")
    if spec.network.instance_norm != config.network.instance_norm:
        _log.warning("network.instance_norm differs from %s's, so its backbone will see other inputs.", config.init)
    return {"run": config.init, "taken": taken, "not_taken": left}


def _their_parts(folder: Path, description: Description, method: Method, config: Config) -> dict[str, State]:
    if is_users_method(description.method) and description.method != config.method:
        # Its code was not asked for, so its parts are known only by our own parts' names.
        weights = read_weights(folder, description).items()
        return {
            name: _own_state(
                {key.removeprefix(f"{name}."): value for key, value in weights if key.startswith(f"{name}.")}
            )
            for name in _parts(method.model)
        }
    as_trained = description.model_copy(update={"temperature": 1.0})
    model = rebuild_model(as_trained, read_weights(folder, description), folder / DESCRIPTION, description.method)
    parts = _parts(model) | {_ANY_BACKBONE: model.first_backbone()}
    return {name: _own_state(part.state_dict()) for name, part in parts.items()}


def _parts(model: Classifier) -> dict[str, nn.Module]:
    """The backbones, their whitenings, and the largest modules with weights that hold no backbone."""
    parts: dict[str, nn.Module] = {}

    def visit(module: nn.Module, name: str) -> None:
        if isinstance(module, Backbone):
            parts[name] = module
            if module.whitening is not None:
                parts[f"{name}.whitening"] = module.whitening
        elif any(isinstance(inner, Backbone) for inner in module.modules()):
            for child_name, child in module.named_children():
                visit(child, f"{name}.{child_name}".lstrip("."))
        elif module.state_dict():
            parts[name] = module

    visit(model, "")
    return parts


def _own_state(state: State) -> State:
    return {name: tensor for name, tensor in state.items() if not name.startswith("whitening.")}


def _misfit(given: State, wanted: State) -> str | None:
    if given.keys() != wanted.keys():
        return "it is built differently"
    for name, tensor in wanted.items():
        if given[name].shape != tensor.shape:
            return f"its {name} is {list(given[name].shape)}, not {list(tensor.shape)}"
    return None
