"""Chooses between the native and the plain implementation, once for each device."""

import os
import threading
import warnings
from typing import Literal

import torch

from concept_kernels import native, plain, selfcheck
from concept_kernels.interface import Kernels
from concept_kernels.targets import BuildError

_chosen: dict[torch.device, Kernels] = {}
_choosing = threading.Lock()


def backend(device: torch.device | str = "cpu") -> Literal["native", "fallback"]:
    """Which path the ops take on `device`. The first call builds the native kernels if need be, and checks them."""
    device = torch.device(device)
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"cannot choose kernels for {device}: torch finds no CUDA device here")
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    return "fallback" if _kernels_on(device) is plain.KERNELS else "native"


def kernels_for(tensor: torch.Tensor) -> Kernels:
    if tensor.dtype == torch.float64 or tensor.numel() == 0 or tensor.is_meta:
        return plain.KERNELS
    return _kernels_on(tensor.device)


def _kernels_on(device: torch.device) -> Kernels:
    if _fallback_is_forced():
        return plain.KERNELS
    if device in _chosen:
        return _chosen[device]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # The check must wait for the device, which would end the capture.
        warnings.warn("concept_kernels: this CUDA graph gets the plain path; call backend(device) first", stacklevel=1)
        return plain.KERNELS
    with _choosing:
        if device not in _chosen:
            _chosen[device] = _choose(device)
    return _chosen[device]


def _fallback_is_forced() -> bool:
    setting = os.environ.get("CONCEPT_KERNELS") or "auto"
    if setting not in ("auto", "fallback"):
        raise ValueError(f"CONCEPT_KERNELS must be 'auto' or 'fallback', got {setting!r}")
    return setting == "fallback"


def _choose(device: torch.device) -> Kernels:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        return _fall_back(device, "there are no native kernels for this kind of device")
    try:
        kernels = native.load(device)
    except BuildError as error:
        return _fall_back(device, str(error))
    return checked(kernels, device)


def checked(kernels: Kernels, device: torch.device) -> Kernels:
    """`kernels` if they pass the first-use check, and otherwise the plain ones."""
    try:
        selfcheck.check(kernels, device)
    except RuntimeError as error:
        return _fall_back(device, f"THE NATIVE KERNELS FAILED THEIR CHECK, please report this: {error}")
    return kernels


def _fall_back(device: torch.device, reason: str) -> Kernels:
    warnings.warn(f"concept_kernels takes the slower plain-torch path on {device}: {reason}", RuntimeWarning, 1)
    return plain.KERNELS
