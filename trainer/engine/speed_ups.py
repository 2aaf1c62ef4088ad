"""Decides whether a run is captured in a CUDA graph and compiled. No clock is read, so a busy machine decides alike."""

import logging
import os
import shutil
from collections.abc import Mapping
from typing import Any

import torch

from trainer.config import Config
from trainer.distributed.launch import Launch
from trainer.engine.updates import has_own_updates
from trainer.errors import InputError
from trainer.methods.base import Method
from trainer.models.compiling import forward_operations

_log = logging.getLogger(__name__)
STEPS_THAT_REPAY_CAPTURE = 200
"""Capturing and checking take about two seconds, and an eager step costs the host 10 to 80 ms."""
OPERATIONS_THAT_REPAY_COMPILING = 4e16
"""Five minutes of an H100's eager steps. Compiling saves a quarter of them, and takes a minute or more."""


def refuse_the_impossible(config: Config, launch: Launch, method: Method) -> None:
    """What was asked for in so many words is not left out quietly."""
    for setting, obstacle in (("graph", _against_capture), ("compile", _against_compiling)):
        if getattr(config, setting) is True and (reason := obstacle(config, launch, method)):
            raise InputError(f"{setting}: {reason}. Leave {setting} out.")


def captures(config: Config, launch: Launch, method: Method) -> bool:
    if config.graph != "auto":
        return config.graph
    repays = launch.device.type == "cuda" and config.steps >= STEPS_THAT_REPAY_CAPTURE
    return repays and _is_possible("graph", _against_capture(config, launch, method))


def compiles(
    config: Config, launch: Launch, method: Method, images_per_step: int, ran_with: Mapping[str, Any] | None
) -> bool:
    """`ran_with` describes a resumed run so far. Compiling changes the rounding, so such a run keeps its choice."""
    if method.uses_stored_features:
        return False
    if config.compile != "auto":
        return config.compile
    if launch.device.type != "cuda":
        return False
    if ran_with and ran_with["device"] == "cuda" and "compiled" in ran_with:
        wanted = ran_with["compiled"]
    else:
        forward = forward_operations(method.model.first_backbone(), int(config.data.image_size))
        wanted = 3 * forward * images_per_step * config.steps / launch.world_size >= OPERATIONS_THAT_REPAY_COMPILING
    return wanted and _is_possible("compile", _against_compiling(config, launch, method))


def _is_possible(setting: str, reason: str | None) -> bool:
    if reason:
        _log.info("The run goes without %s: %s.", setting, reason)
    return reason is None


def _against_capture(config: Config, launch: Launch, method: Method) -> str | None:
    if not method.static_step:
        return f"{config.method} does not declare a static step, so a replay could repeat an earlier step's numbers"
    if has_own_updates(method):
        return f"with these settings {config.method} takes its own gradients"
    if launch.deepspeed:
        return "DeepSpeed reads values from the device in every step, which a CUDA graph cannot do"
    if launch.device.type != "cuda":
        return "a CUDA graph needs a GPU, and this run is on the CPU"
    return None


def _against_compiling(config: Config, launch: Launch, method: Method) -> str | None:
    if method.second_derivatives or has_own_updates(method):
        return f"{config.method} cannot be compiled, since it takes its own gradients"
    if launch.zero_stage == 3:
        return "ZeRO 3 gathers each layer's weights in hooks, which cannot be compiled"
    if launch.device == torch.device("cpu") and not shutil.which(os.environ.get("CXX", "g++")):
        return "on a CPU it needs a C++ compiler, such as g++, and there is none"
    return None
