"""Takes optimiser steps in one process or under DDP. `zero.py` does the same under DeepSpeed."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.sgd import sgd

from trainer.config import Config
from trainer.distributed.meeting import tell_all
from trainer.engine.dials import Dials
from trainer.engine.optimizer import build_optimizer, learning_rate, state_keys
from trainer.errors import InputError
from trainer.methods.base import Average, Batches, Losses, Method, Step
from trainer.models.backbone import Backbone
from trainer.models.compiling import Compiler

_T = TypeVar("_T")
AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE, LOSS_SCALE_INTERVAL = 2.0**14, 2000


@dataclass
class OptimizerState:
    """The same under every engine and world size."""

    tensors: dict[str, Tensor]
    """Whole tensors, keyed `<parameter name>/<state name>`."""
    updates: int
    """Updates so far; fewer than the steps if float16 overflowed."""
    loss_scale: float = FIRST_LOSS_SCALE
    steps_at_loss_scale: int = 0


def named_values(losses: Losses, total: Tensor) -> dict[str, Tensor]:
    """What is logged of a step, under TensorBoard's names."""
    named = {f"loss/{name}": term for name, term in losses.terms.items()} | {"loss/total": total}
    return named | {f"train/{name}": value for name, value in losses.statistics.items()}


class _Gateway(nn.Module):
    """The module that DDP or DeepSpeed wraps. Every use of the method passes through its `forward`."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method

    def forward(self, work: Callable[[], _T], device_type: str, dtype: torch.dtype | None) -> _T:
        with torch.autocast(device_type, dtype=dtype, enabled=dtype is not None):
            return work()


class Stepper:
    _takes_tensor_rates = True

    def __init__(self, accelerator: Accelerator, method: Method, config: Config, precision: str) -> None:
        self.accelerator, self.method, self.config, self.precision = accelerator, method, config, precision
        self.device = accelerator.device
        self.trained = {name: value for name, value in method.named_parameters() if value.requires_grad}
        self.state_keys = state_keys(config.optim)
        self.value_names: list[str] = []
        self.gateway = _Gateway(method)
        self._dials = Dials(self.device)
        self._compiler: Compiler | None = None
        self._prepare()

    def _prepare(self) -> None:
        self.method.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = build_optimizer(self.method, self.config.optim)
        self.scaler = torch.amp.GradScaler(
            self.device.type, FIRST_LOSS_SCALE, growth_interval=LOSS_SCALE_INTERVAL, enabled=self.precision == "fp16"
        )
        self._join_ranks()

    def _join_ranks(self) -> None:
        # Buffers are either equal on all ranks by construction or shared when they are needed.
        self.accelerator.ddp_handler = DistributedDataParallelKwargs(
            broadcast_buffers=False, gradient_as_bucket_view=True
        )
        with warnings.catch_warnings():
            # Its successor in torch 2.14 is unknown to Accelerate and older torch, and still copies buffers once.
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
            self.wrapped = self.accelerator.prepare_model(self.gateway)
        self.name = "ddp" if isinstance(self.wrapped, nn.parallel.DistributedDataParallel) else "single"
        if self.name == "single" and self.accelerator.num_processes > 1:
            raise InputError("Accelerate started several ranks but did not join them in DDP. Use a file from launch/.")

    def process_groups(self) -> list[Any]:
        """The groups that the engine has made for itself."""
        return []

    def compile_backbones(self) -> None:
        seconds = self.config.distributed.startup_timeout
        self._compiler = Compiler(lambda failure: max(tell_all(failure, seconds)))
        for backbone in (module for module in self.method.modules() if isinstance(module, Backbone)):
            self._compiler.take_over(backbone)

    @property
    def compiled(self) -> bool:
        return self._compiler is not None and not self._compiler.failure

    def facts(self) -> dict[str, Any]:
        """What metrics.json should say of how the steps were taken."""
        return {"compiled": self.compiled}

    def stalled_seconds(self) -> float:
        """How long the device has been at a step whose collectives have no time-out. Any thread may ask."""
        return 0.0

    def close(self) -> None:
        """Call after the last step."""
        if self._compiler:
            self._compiler.hand_back()

    def step(self, batches: Batches, step: Step) -> Tensor:
        """One update. Returns this rank's losses and statistics in the order of `value_names`, on the device."""
        groups, self._averages = self.optimizer.param_groups, self.method.averages(step)
        rate = learning_rate(self.config.optim, step.index, step.total)
        rates: list[Any] = [*(rate * group["lr_scale"] for group in groups), *(mean.rate for mean in self._averages)]
        scheduled = self.method.schedule(step)
        if self.method.static_step and self._takes_tensor_rates:
            on_device = self._dials.set(scheduled | {f"rate {number}": rate for number, rate in enumerate(rates)})
            rates = list(on_device.values())[len(scheduled) :]
        else:
            on_device = self._dials.set(scheduled)
        for group, group_rate in zip(groups, rates, strict=False):
            group["lr"] = group_rate
        self._averages = [mean._replace(rate=r) for mean, r in zip(self._averages, rates[len(groups) :], strict=True)]
        return self._take(batches, replace(step, scheduled=on_device))

    def _take(self, batches: Batches, step: Step) -> Tensor:
        """The part of a step that runs on the device."""
        if type(self.method).before_step is not Method.before_step:
            self.without_gradients(lambda: self.method.before_step(step), autocast=True)
        parts = self.config.accumulate
        chunks = {name: batch.chunk(parts) if parts > 1 else [batch] for name, batch in batches.items()}
        with sdpa_kernel(SDPBackend.MATH) if self.method.second_derivatives else contextlib.nullcontext():
            values = self._learn([{name: chunk[part] for name, chunk in chunks.items()} for part in range(parts)], step)
        with torch.no_grad():
            for average in self._averages:
                self._follow(average)
            self.method.after_step(step)
        return values

    def _learn(self, micro_batches: list[Batches], step: Step) -> Tensor:
        values = []
        for batches in micro_batches:
            with self._accumulating(last=batches is micro_batches[-1]):
                loss, measured = self._forward(batches, step)
                self._backward(loss)
            values.append(measured)
        self._update()
        return torch.stack(values).mean(0) if len(values) > 1 else values[0]

    def _forward(self, batches: Batches, step: Step) -> tuple[Tensor, Tensor]:
        def work() -> tuple[Tensor, Tensor]:
            losses = self.method(batches, step)
            total = losses.total()
            named = named_values(losses, total)
            self.value_names = list(named)
            return total, torch.stack([value.detach().float() for value in named.values()])

        return self.wrapped(work, self.device.type, AUTOCAST_TYPES[self.precision])

    @contextlib.contextmanager
    def _accumulating(self, last: bool) -> Iterator[None]:
        with contextlib.nullcontext() if last else self.accelerator.no_sync(self.wrapped):
            yield

    def _backward(self, loss: Tensor) -> None:
        parts = self.config.accumulate
        self.scaler.scale(loss / parts if parts > 1 else loss).backward()

    def _update(self) -> None:
        if self.config.optim.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.trained.values(), self.config.optim.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _follow(self, average: Average) -> None:
        pairs = zip(average.average.parameters(), average.trained.parameters(), strict=True)
        moving = [(self._own_part(slow), self._own_part(fast)) for slow, fast in pairs if fast.requires_grad]
        slow, fast = [slow for slow, _ in moving], [fast for _, fast in moving]
        if isinstance(average.rate, Tensor):
            # The fused lerp takes no tensor as its weight. This is the same one pass: slow -= rate * (slow - fast).
            plain: dict[str, Any] = {"momentum": 0, "dampening": 0, "nesterov": False}
            sgd(slow, fast, [None] * len(slow), fused=True, lr=average.rate, weight_decay=1, maximize=True, **plain)
        else:
            torch._foreach_lerp_(slow, fast, average.rate)

    def _own_part(self, parameter: nn.Parameter) -> Tensor:
        """What this rank stores of a parameter."""
        return parameter

    @torch.no_grad()
    def without_gradients(self, work: Callable[[], _T], autocast: bool = False) -> _T:
        """Run `work`, which calls the method's modules. All ranks must make the same calls."""
        return self.gateway(work, self.device.type, AUTOCAST_TYPES[self.precision] if autocast else None)

    def weights(self, module: nn.Module) -> dict[str, Tensor]:
        """Host copies of the module's whole state on the first rank, nothing on the others. All ranks call it."""
        return self._on_first_rank(module.state_dict())

    def _on_first_rank(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not self.accelerator.is_main_process:
            return {}
        plain = torch.contiguous_format
        return {name: tensor.detach().to("cpu", copy=True, memory_format=plain) for name, tensor in tensors.items()}

    def optimizer_state(self) -> OptimizerState:
        """All ranks call it; only the first gets the tensors."""
        states = {name: self.optimizer.state[parameter] for name, parameter in self.trained.items()}
        tensors = {
            f"{name}/{key}": state[key] if state.get(key) is not None else torch.zeros_like(self.trained[name])
            for name, state in states.items()
            for key in self.state_keys
        }
        result = OptimizerState(self._on_first_rank(tensors), self._updates())
        if scaler := self.scaler.state_dict():
            result.loss_scale, result.steps_at_loss_scale = scaler["scale"], scaler["_growth_tracker"]
        return result

    def restore(self, stored: OptimizerState | None) -> None:
        """Set the optimiser's state: a stored one, or zeros.

        Zeros are made here because fused SGD leaves its momentum uninitialised if float16 skips its first update.
        """
        for name, parameter in self.trained.items():
            self.optimizer.state[parameter] = state = self._blank_state(parameter, stored)
            for key in self.state_keys if stored else ():
                state[key].copy_(stored.tensors[f"{name}/{key}"])  # type: ignore[union-attr]
        if stored and (scaler := self.scaler.state_dict()):
            self.scaler.load_state_dict(
                scaler | {"scale": stored.loss_scale, "_growth_tracker": stored.steps_at_loss_scale}
            )

    def _blank_state(self, parameter: Tensor, stored: OptimizerState | None) -> dict[str, Any]:
        state = {key: torch.zeros_like(parameter) for key in self.state_keys}
        if self.config.optim.name != "sgd":
            state["step"] = torch.tensor(float(stored.updates if stored else 0), device=parameter.device)
        return state

    def _updates(self) -> int:
        """Only Adam counts them."""
        return next((int(state.get("step", 0)) for state in self.optimizer.state.values()), 0)
