"""Takes optimiser steps under DeepSpeed ZeRO 1, 2 and 3.

Parameters stay in float32, and autocast and the loss scale are ours. DeepSpeed's bf16 and fp16 modes cast buffers
too, which breaks batch norm, and its autocast mode clips gradients before it unscales them.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn

from trainer.engine.optimizer import build_optimizer
from trainer.engine.stepper import AUTOCAST_TYPES, FIRST_LOSS_SCALE, LOSS_SCALE_INTERVAL, OptimizerState, Stepper
from trainer.errors import InputError
from trainer.methods.base import Average

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class ZeroStepper(Stepper):
    _takes_tensor_rates = False  # its optimiser may run on the host

    def _prepare(self) -> None:
        # DeepSpeed calls collectives by names that torch 2.14 deprecates, which would print a line per step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        settings = self.accelerator.state.deepspeed_plugin.deepspeed_config
        self.stage = self._configure(settings)
        self.name = f"zero{self.stage}"
        self.optimizer = build_optimizer(self.method, self.config.optim)
        self.wrapped, _ = self.accelerator.prepare(self.gateway, self.optimizer)
        if not isinstance(self.wrapped, deepspeed.DeepSpeedEngine):
            raise InputError(
                "The launcher asked for DeepSpeed, but Accelerate did not start it. Use launch/zero2.yaml."
            )
        self.loss_scale, self.steps_at_loss_scale = FIRST_LOSS_SCALE, 0

    def _configure(self, settings: dict) -> int:
        """Put this run's settings into the launcher's DeepSpeed settings, and return the stage."""
        zero = settings["zero_optimization"]
        stage = zero.get("stage")
        if stage not in (1, 2, 3):
            raise InputError(f"The launcher asks for ZeRO stage {stage}. Use stage 1, 2 or 3, or plain DDP.")
        for section in ("fp16", "bf16", "torch_autocast"):
            if settings.get(section, {}).get("enabled") is True:
                raise InputError(f"The DeepSpeed file turns on {section}. Remove it and set --precision instead.")
        for section, setting in (("optimizer", "optim"), ("scheduler", "optim.schedule")):
            if section in settings:
                raise InputError(f"The DeepSpeed file names its own {section}. Remove it and use {setting} instead.")
        if "nvme" in (zero.get(part, {}).get("device") for part in ("offload_optimizer", "offload_param")):
            raise InputError("The launcher asks for NVMe offload, which is not supported. Offload to the cpu.")
        if self.config.distributed.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.device.type == "cuda"}
        # DeepSpeed's default buckets hold 500 million numbers, whatever the model's size.
        bucket = min(sum(parameter.numel() for parameter in self.trained.values()), 25_000_000)
        zero.setdefault("reduce_bucket_size", bucket)
        zero.setdefault("overlap_comm", self.device.type == "cuda")
        if stage == 3:
            zero.setdefault("stage3_prefetch_bucket_size", bucket)
            zero.setdefault("stage3_max_reuse_distance", bucket)
            zero.setdefault("sub_group_size", 4 * bucket)
        parts = self.config.accumulate
        self.accelerator.gradient_accumulation_steps = parts
        settings.update(
            train_batch_size=self.config.batch_size,
            train_micro_batch_size_per_gpu=self.config.batch_size // parts // self.accelerator.num_processes,
            gradient_accumulation_steps=parts,
            gradient_clipping=self.config.optim.clip,
            zero_force_ds_cpu_optimizer=False,  # torch's fused optimisers run on the host without a build
        )
        return stage

    def process_groups(self) -> list[Any]:
        return [self.wrapped.data_parallel_group, self.wrapped.seq_data_parallel_group]

    @contextlib.contextmanager
    def _accumulating(self, last: bool) -> Iterator[None]:
        if self.precision == "fp16":
            self.wrapped.optimizer.override_loss_scale(self.loss_scale)
        yield

    def _backward(self, loss: Tensor) -> None:
        self.wrapped.backward(loss)
        self.wrapped.step()  # DeepSpeed counts micro-batches and updates after the last

    def _update(self) -> None:
        overflowed = self.wrapped.optimizer.overflow
        if self.precision != "fp16":
            if overflowed:
                _log.warning("A gradient was not finite, and DeepSpeed skipped that update.")
        elif overflowed:
            self.loss_scale, self.steps_at_loss_scale = self.loss_scale / 2, 0
        elif self.steps_at_loss_scale + 1 == LOSS_SCALE_INTERVAL:
            self.loss_scale, self.steps_at_loss_scale = self.loss_scale * 2, 0
        else:
            self.steps_at_loss_scale += 1

    def _follow(self, average: Average) -> None:
        """ZeRO 3 gathers parameters on a stream of its own, which must not read a part while this one writes it."""
        fence = deepspeed.get_accelerator().synchronize if self.stage == 3 else lambda: None
        fence()
        super()._follow(average)
        fence()

    def _own_part(self, parameter: Any) -> Tensor:
        if self.stage < 3:
            return parameter
        if not parameter.requires_grad:
            # Small parameters stay gathered between steps, and that copy is about to be out of date.
            parameter.partition()
        return parameter.ds_tensor

    @torch.no_grad()
    def without_gradients(self, work: Callable[[], _T], autocast: bool = False) -> _T:
        if self.stage < 3:
            return super().without_gradients(work, autocast)
        return self.wrapped(work, self.device.type, AUTOCAST_TYPES[self.precision] if autocast else None)

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        whole: dict[str, Tensor] = {}
        for name, tensor in module.state_dict(keep_vars=True).items():
            # One at a time, so that no device ever holds the whole model.
            with deepspeed.zero.GatheredParameters([tensor], enabled=hasattr(tensor, "ds_id")):
                whole |= self._on_first_rank({name: tensor})
        return whole

    def optimizer_state(self) -> OptimizerState:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.trained.items():
            for key in self.state_keys:
                tensors |= self._on_first_rank({f"{name}/{key}": safe_get_full_optimizer_state(parameter, key)})
        return OptimizerState(tensors, self._updates(), self.loss_scale, self.steps_at_loss_scale)

    def restore(self, stored: OptimizerState | None) -> None:
        # The setters need the state to exist, and DeepSpeed would make it only in the first update.
        zero = self.wrapped.optimizer
        shards = zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups
        for shard in shards:
            self.optimizer.state[shard] = self._blank_state(shard, stored)
        if self.stage < 3:
            zero._lazy_init_hp_params_optimizer_state()
        if stored is None:
            return
        for name, parameter in self.trained.items():
            for key in self.state_keys:
                self._set_state(parameter, key, stored.tensors[f"{name}/{key}"].flatten().to(self.device))
        self.loss_scale, self.steps_at_loss_scale = stored.loss_scale, stored.steps_at_loss_scale

    def _set_state(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        if self.stage < 3:
            safe_set_full_optimizer_state(parameter, whole, key)
            return
        # ZeRO-3 pads a parameter to a multiple of the world size, and its setter for whole tensors fails on that.
        ranks = self.accelerator.num_processes
        parts = nn.functional.pad(whole, (0, -len(whole) % ranks)).view(ranks, -1)
        safe_set_local_optimizer_state(parameter, parts[self.accelerator.process_index], key)
