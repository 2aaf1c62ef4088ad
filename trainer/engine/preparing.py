"""Gets a method ready for its first step: its weights, its own work on the data, and the engine that it runs under."""

import functools
import logging
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from trainer.adaptation.labelled import Features
from trainer.config import Config
from trainer.distributed.allocator import keep_freed_memory
from trainer.distributed.launch import Launch
from trainer.engine import speed_ups
from trainer.engine.checkpoints import Checkpoint
from trainer.engine.feed import Feed
from trainer.engine.graph import GraphStepper
from trainer.engine.starting_point import initial_memory, initial_model, take_initial_weights
from trainer.engine.stepper import Stepper
from trainer.engine.teaching import Teaching
from trainer.engine.updates import UpdatesStepper, has_own_updates
from trainer.errors import InputError
from trainer.methods.base import Given, Method
from trainer.models import batch_norm
from trainer.models.backbones import Timm
from trainer.models.small_maps import speed_up_small_maps
from trainer.storage.checkpoint_files import newest_notes
from trainer.storage.run_folder import CONFIG

_log = logging.getLogger(__name__)


def refuse_the_impossible(config: Config, launch: Launch, method: Method) -> None:
    reason = method.no_zero
    if reason is None and has_own_updates(method):
        reason = "chooses the gradients and parameters of each update itself, and DeepSpeed updates all from one loss"
    if reason and launch.deepspeed:
        raise InputError(f"{config.method} cannot run under ZeRO: it {reason}. Use DDP, as in launch/multi_gpu.yaml.")
    if config.accumulate > 1 and method.compares_rows and not newest_notes(Path(config.run_dir)):
        raise InputError(
            f"accumulate: {config.method} compares the images of a batch with each other, so micro-batches would "
            "change what it learns. Leave it out; more ranks or network.activation_checkpointing save memory too."
        )
    speed_ups.refuse_the_impossible(config, launch, method)


def prepare_method(method: Method, feed: Feed, accelerator: Accelerator, resumed: Checkpoint | None) -> dict[str, Any]:
    """Puts it on its device, and returns what metrics.json should say of its data."""
    config, launch = feed.config, feed.launch
    if launch.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    elif launch.world_size == 1:  # several CPU ranks have to share their machine's memory
        keep_freed_memory()
    batch_norm.apply_policy(method, config.network.batch_norm, launch.device, method.second_derivatives)
    if config.batch_size == launch.world_size * config.accumulate and batch_norm.local_layers(method):
        raise InputError("batch_size leaves one image per rank, too few for batch norm. Raise it, or freeze the norm.")
    facts: dict[str, Any] = {"init": take_initial_weights(method, config)} if config.init and not resumed else {}
    method.to(launch.device)
    # What is left over belongs to buffers that the method makes once it has seen the data.
    left_over = _restore(config, method, resumed.weights, is_first_part=True) if resumed else {}
    backbone = method.model.first_backbone()

    @functools.cache
    def features() -> Features:
        if not backbone.pretrained and not config.init:
            _log.warning("The backbone is frozen and has random weights. Leave backbone out, or give a pretrained one.")
        table = feed.use_features(backbone)
        computed, seconds = table.computed + int(feed.peeked[0]), table.seconds + float(feed.peeked[1])
        facts["features"] = {"images": len(table), "computed": computed, "precision": table.precision}
        facts["images_per_second"] = computed / seconds if computed else 0.0
        return table.of

    if method.uses_stored_features:
        feed.expect_features(backbone)
    facts |= feed.use_words(method.soft_concepts)
    given = Given(
        feed.images,
        feed.eval_view,
        config.seed,
        config.data.balanced,
        facts.get("init", {}).get("taken", []),
        lambda: initial_memory(config) if not config.data.source or (config.init and not resumed) else None,
        lambda: initial_model(config, method.spec) if config.init and not resumed else None,
        feed.reader,
        feed.phrases,
        features,
        functools.partial(feed.peek, backbone),
        functools.partial(feed.shrunk, backbone),
        Teaching(config, launch, accelerator, feed),
    )
    facts |= method.prepare(given)
    if method.uses_stored_features:
        features()
    if left_over:
        _restore(config, method, left_over, is_first_part=False)
    return facts


def make_stepper(method: Method, feed: Feed, accelerator: Accelerator, resumed: Checkpoint | None) -> Stepper:
    config, launch, ran_with = feed.config, feed.launch, resumed.notes.get("ran_with") if resumed else None
    compiles = speed_ups.compiles(config, launch, method, method.backbone_images(feed.batch_sizes), ran_with)
    if launch.device.type == "cpu" and not compiles:
        for backbone in (module for module in method.modules() if isinstance(module, Timm)):
            speed_up_small_maps(backbone)
    kind: type[Stepper] = UpdatesStepper if has_own_updates(method) else Stepper
    if speed_ups.captures(config, launch, method):
        kind = GraphStepper
    elif launch.deepspeed:
        from trainer.engine.zero import ZeroStepper

        kind = ZeroStepper
    if method.uses_stored_features:  # a head needs no micro-batches, which would change losses that compare rows
        config = config.model_copy(update={"accumulate": 1})
    stepper = kind(accelerator, method.train(), config, launch.precision)
    if compiles:
        stepper.compile_backbones()
    stepper.restore(resumed.optimizer if resumed else None)
    return stepper


def _restore(config: Config, method: Method, weights: dict[str, Tensor], is_first_part: bool) -> dict[str, Tensor]:
    """Returns the tensors that the method has no place for."""
    misfit = InputError(
        f"{config.run_dir} holds another experiment: its checkpoint does not fit these settings. "
        f"Undo any edits to its {CONFIG}, or choose another run_dir."
    )
    try:
        missing, unexpected = method.load_state_dict(weights, strict=False)
    except (RuntimeError, KeyError) as error:
        raise misfit from error
    if missing if is_first_part else unexpected:
        raise misfit
    return {name: weights[name] for name in unexpected}
