"""Starts Accelerate as the launcher asked, and refuses what would silently be something else."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin, InitProcessGroupKwargs

from data_shards import ImageSet
from trainer.config import Config
from trainer.distributed.devices import asked, choose_device
from trainer.distributed.meeting import check_same_job, first_line, meeting, wait_for_first_rank
from trainer.distributed.watchdog import Watchdog
from trainer.errors import InputError, TrainingError, import_extra

_LAUNCHER_PRECISION = {"no": None, "bf16": "bf16", "fp16": "fp16"}
_MAY_DIFFER = {"data", "run_dir", "init", "backbone", "text_model", "loader", "workers", "threads"}
"""Between machines: paths, and the means of loading."""


@dataclass(frozen=True)
class Launch:
    """What the launcher asked for, known before the ranks meet."""

    rank: int
    world_size: int
    device: torch.device
    precision: str
    deepspeed: bool

    @classmethod
    def read(cls, config: Config) -> "Launch":
        world_size = int(os.environ.get("WORLD_SIZE", 1))
        device = choose_device()
        launch = cls(
            int(os.environ.get("RANK", 0)),
            world_size,
            device,
            _precision(config.precision, device),
            asked("ACCELERATE_USE_DEEPSPEED"),
        )
        launch._check(config)
        return launch

    @property
    def zero_stage(self) -> int:
        """0 without DeepSpeed."""
        return DeepSpeedPlugin().zero_stage if self.deepspeed else 0

    def _check(self, config: Config) -> None:
        parts = self.world_size * config.accumulate
        if config.batch_size % parts:
            raise InputError(
                f"batch_size: {config.batch_size} cannot be cut evenly among {self.world_size} ranks and "
                f"{config.accumulate} micro-batches. Use a multiple of {parts}."
            )
        if asked("ACCELERATE_USE_FSDP") or asked("ACCELERATE_USE_MEGATRON_LM"):
            raise InputError("The launcher asks for FSDP or Megatron, which are not supported. Use launch/zero3.yaml.")
        if config.distributed.offload_optimizer and not self.deepspeed:
            raise InputError("distributed.offload_optimizer needs ZeRO. Launch with --config_file launch/zero2.yaml.")
        # Both change the result, so they belong to the experiment's settings and not to the launch line.
        for variable, setting, value, neutral in (
            ("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "accumulate", config.accumulate, 1),
            ("ACCELERATE_GRADIENT_CLIPPING", "optim.clip", config.optim.clip, 0),
        ):
            given = os.environ.get(variable, "auto")
            if given not in ("auto", "none") and float(given) not in (value, neutral):
                raise InputError(f"The launcher asks for {given} where {setting} is {value}. Add --{setting} {given}.")
        if self.world_size == 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            raise InputError("srun started several tasks that each run alone. Use launch/job.sbatch.")

    @contextlib.contextmanager
    def meet(self, config: Config, sets: Mapping[str, ImageSet]) -> Iterator[tuple[Accelerator, Watchdog]]:
        """Inside this the ranks have the same job, and watch each other. They leave it together."""
        joined_before, seconds = dist.is_initialized(), config.distributed.startup_timeout
        job = {f"the {name} images or their labels": images.fingerprint for name, images in sets.items()}
        job |= {f"the setting {name}": value for name, value in config.as_written().items() if name not in _MAY_DIFFER}
        with explaining_lost_ranks(config):
            accelerator = self.start(config)
            with Watchdog(config.distributed.timeout) as watchdog:
                check_same_job(job, seconds)
                yield accelerator, watchdog
                wait_for_first_rank(seconds)
        if dist.is_initialized() and not joined_before:
            dist.barrier()  # a rank that left early could make the launcher end the one that is still writing
            dist.destroy_process_group()

    def start(self, config: Config) -> Accelerator:
        """Meet the other ranks."""
        on_cpu = self.device.type == "cpu"
        if self.deepspeed:
            deepspeed = import_extra("deepspeed", "deepspeed")
            import_extra("transformers", "deepspeed")
            if on_cpu:
                # An optional shared-memory op that takes minutes to compile and leaves a stale lock when killed.
                deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        seconds = config.distributed.startup_timeout
        group = InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=timedelta(seconds=seconds))
        if self.deepspeed:
            os.environ.pop("ACCELERATE_USE_CPU", None)
        strangers = self.world_size > 1 and "MASTER_ADDR" in os.environ and not dist.is_initialized()
        with meeting(self.device.type, seconds) if strangers else contextlib.nullcontext():
            accelerator = Accelerator(
                # Without this flag CPU processes each run alone; with it DeepSpeed is dropped. Both happen silently.
                cpu=on_cpu and not self.deepspeed,
                # The engine applies autocast and loss scaling itself, in the same way under DDP and ZeRO.
                mixed_precision="no",
                kwargs_handlers=[group] if "LOCAL_RANK" in os.environ else [],
            )
            self._check_started(accelerator)
        if self.deepspeed:
            from transformers.integrations import unset_hf_deepspeed_config

            # Or under ZeRO 3, whatever zero3_init_flag says, every transformers model that is opened from now on would
            # be divided among the ranks: the text model too, and the finished model, which only the first rank opens.
            unset_hf_deepspeed_config()
        return accelerator

    def _check_started(self, accelerator: Accelerator) -> None:
        got = accelerator.num_processes, accelerator.distributed_type == "DEEPSPEED", accelerator.device.type
        if got != (self.world_size, self.deepspeed, self.device.type):
            raise InputError(
                f"The launcher asked for {self.world_size} ranks on {self.device.type}"
                f"{' with DeepSpeed' if self.deepspeed else ''}, but Accelerate started {accelerator.num_processes} "
                f"on {accelerator.device.type} as {accelerator.distributed_type.value}. Use a file from launch/."
            )


def shorten_timeout(seconds: int, other_groups: Sequence[Any]) -> None:
    """Start-up is over: from now on a rank that stays silent this long ends the job."""
    if dist.is_initialized():
        dist.barrier()
        set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
        groups: list[Any] = [dist.group.WORLD, *other_groups]
        for group in groups:
            set_timeout(timedelta(seconds=seconds), group)
            group.get_group_store().set_timeout(timedelta(seconds=seconds))  # nt_xent's ranks meet in the store


@contextlib.contextmanager
def explaining_lost_ranks(config: Config) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # gloo's failures are plain RuntimeErrors.
        lost = isinstance(error, dist.DistError) or re.search(r"gloo/transport|Operation timed out", str(error))
        if not lost or isinstance(error, TrainingError):
            raise
        cause = first_line(error)
        raise TrainingError(
            f"Rank {os.environ.get('RANK', 0)} lost contact with another rank, which has died or been silent for "
            f"{config.distributed.timeout} s (distributed.timeout). Its log says why; run again to resume. [{cause}]"
        ) from error


def _precision(setting: str, device: torch.device) -> str:
    word = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if word not in _LAUNCHER_PRECISION:
        raise InputError(f"The launcher asks for {word}, which is not supported. Use --mixed_precision bf16.")
    wanted = _LAUNCHER_PRECISION[word]
    if wanted and setting not in ("auto", wanted):
        raise InputError(f"The launcher asks for {wanted}, but precision is {setting}. Set only one of them.")
    if wanted or setting != "auto":
        return wanted or setting
    if device.type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
