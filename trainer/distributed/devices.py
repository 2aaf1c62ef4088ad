"""Chooses a rank's device. A job that was meant for GPUs does not train on CPUs unless it is told to."""

import argparse
import contextlib
import logging
import os
import warnings
from pathlib import Path

import psutil
import torch
import yaml

from trainer.errors import InputError

_log = logging.getLogger(__name__)


def asked(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def choose_device() -> torch.device:
    gpu_ids = os.environ.get("CUDA_VISIBLE_DEVICES", _launch_files_gpu_ids())
    if asked("ACCELERATE_USE_CPU") or (gpu_ids is not None and gpu_ids.partition(",")[0] in ("", "-1")):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if (fault := _start_cuda(index)) is None:
        return torch.device("cuda", index)
    if sign := _sign_of_a_gpu_job(gpu_ids):
        raise InputError(
            f"{sign}, but CUDA cannot be used: {fault}. Check nvidia-smi, and install a torch that suits the driver "
            "and the GPU. To train on CPUs, use launch/cpu.yaml or set CUDA_VISIBLE_DEVICES=-1."
        )
    if _machine_has_gpu():
        _log.warning("This machine's GPU cannot be used, so training runs on the CPU: %s.", fault)
    return torch.device("cpu")


def _start_cuda(index: int) -> str | None:
    """Make this GPU the current one, or say why it cannot compute."""
    if not torch.backends.cuda.is_built():
        return "this torch was built without it"
    with warnings.catch_warnings(record=True) as warned:  # an old driver is only a warning to torch
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if not available:
        return _first_sentence(warned[0].message) if warned else "torch finds no GPU with a driver"
    if index >= torch.cuda.device_count():
        raise InputError(
            f"The launcher started more processes than this machine's {torch.cuda.device_count()} GPUs. "
            "Lower --num_processes."
        )
    try:
        torch.cuda.set_device(index)
        torch.ones(1, device="cuda").item()  # a GPU that is too old for this torch fails only at its first kernel
    except RuntimeError as error:
        return _first_sentence(error)
    return None


def _sign_of_a_gpu_job(gpu_ids: str | None) -> str | None:
    if gpu_ids is not None:
        return f"The job asks for GPUs ({gpu_ids})"
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        return "Slurm gave the job GPUs"
    if "LOCAL_RANK" not in os.environ:
        return None
    # Accelerate's launcher always sets this variable. Without DeepSpeed, it makes ranks only for MULTI_GPU.
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ and not asked("ACCELERATE_USE_DEEPSPEED"):
        return "The launcher asks for GPUs"
    return "This machine has a GPU" if _machine_has_gpu() else None


def _machine_has_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def _launch_files_gpu_ids() -> str | None:
    """Accelerate tells its processes nothing of `gpu_ids: all`, nor of any ids where torch was built without CUDA."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config_file", "--config-file", nargs="?")
    with contextlib.suppress(psutil.Error, OSError):
        if "ACCELERATE_DYNAMO_BACKEND" in os.environ:
            file = parser.parse_known_args(psutil.Process(os.getppid()).cmdline())[0].config_file
            if file and (ids := yaml.safe_load(Path(file).read_bytes()).get("gpu_ids")) is not None:
                return str(ids)
    return None


def _first_sentence(cause: object) -> str:
    return str(cause).partition("\n")[0].partition(". ")[0].rstrip(".")
