"""The `graph` setting: whole steps captured in CUDA graphs, which replay without Python."""

import contextlib
import dataclasses
import gc
import logging
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from data_shards import Batch
from trainer.collectives import sum_over_ranks
from trainer.engine.dials import Shapes, shapes_of
from trainer.engine.stepper import Stepper
from trainer.methods.base import Batches, Step

_log = logging.getLogger(__name__)
# DDP times its first ten steps with events, which a capture cannot hold.
_WARM_UP_STEPS = {"single": 2, "ddp": 11}
_MOST_GRAPHS = 16
# Some of cuDNN's and attention's gradients are summed in another order each time, so bits cannot be compared.
_TOLERANCE = 0.05


@dataclasses.dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    values: Tensor
    checked: bool = False


class GraphStepper(Stepper):
    """Keeps a graph for each set of shapes that the method's schedule takes."""

    def _prepare(self) -> None:
        self._graphs: dict[Shapes, _Captured] = {}
        self._inputs: Batches | None = None
        self._eager_steps, self._failure = 0, ""
        self._newest_replay = torch.cuda.Event(), 0.0
        self._pool = torch.cuda.graph_pool_handle()
        # Autograd remembers the stream on which it first met a parameter, and the default one cannot be captured.
        self._stream = torch.cuda.Stream(self.device)
        with self._on_own_stream():
            super()._prepare()
        if self.name == "ddp":
            self.wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)

    def facts(self) -> dict[str, Any]:
        captured = any(graph.checked for graph in self._graphs.values())
        how = "captured" if captured else f"eager: {self._failure or 'the run ended during warm-up'}"
        return super().facts() | {"graph": how}

    def stalled_seconds(self) -> float:
        done, began = self._newest_replay
        return 0.0 if done.query() else time.monotonic() - began

    def close(self) -> None:
        super().close()
        self._graphs.clear()  # NCCL does not shut down while a graph holds its collectives

    def _take(self, batches: Batches, step: Step) -> Tensor:
        if self._failure:
            return self._eagerly(batches, step)
        batches, shapes = self._held(batches), shapes_of(step.scheduled or {})
        captured = self._graphs.get(shapes)
        if captured is None:
            torch.cuda.reset_peak_memory_stats(self.device)
            values = self._eagerly(batches, step)
            self._eager_steps += 1
            if self._eager_steps >= _WARM_UP_STEPS[self.name] and len(self._graphs) < _MOST_GRAPHS:
                if not self._graphs:
                    self._go_on_unless(self._lack_of_room())
                if not self._failure:
                    self._go_on_unless(self._capture(shapes, batches, step))
            return values
        if not captured.checked:
            return self._check(captured, batches, step)
        self._replay(captured)
        return captured.values.clone()

    def _replay(self, captured: _Captured) -> None:
        captured.graph.replay()
        self._newest_replay = torch.cuda.current_stream(self.device).record_event(), time.monotonic()

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            yield
        outer.wait_stream(self._stream)

    def _eagerly(self, batches: Batches, step: Step) -> Tensor:
        with self._on_own_stream():
            return super()._take(batches, step)

    def _held(self, batches: Batches) -> Batches:
        """The batches, copied to where the graphs read them."""
        if self._inputs is None:
            self._inputs = {name: batch.map(torch.empty_like) for name, batch in batches.items()}
        for name, batch in batches.items():
            for held, given in zip(_tensors(self._inputs[name]), _tensors(batch), strict=True):
                held.copy_(given)
        return self._inputs

    def _lack_of_room(self) -> str:
        """A graph keeps a step's memory for itself, and its check needs as much again."""
        free, _ = torch.cuda.mem_get_info(self.device)
        held, peak = torch.cuda.memory_allocated(self.device), torch.cuda.max_memory_allocated(self.device)
        fits = 2.5 * (peak - held) + 2 * held < free + torch.cuda.memory_reserved(self.device) - held
        return "" if fits or self.config.graph is True else "the step leaves too little memory to check a graph"

    def _capture(self, shapes: Shapes, batches: Batches, step: Step) -> str:
        """Records a step without taking it. Returns why that failed, if it did."""
        graph, take = torch.cuda.CUDAGraph(), super()._take
        for group in self.optimizer.param_groups:
            group["capturable"] = True
        try:
            with self._on_own_stream():
                values = record(graph, lambda: take(batches, step), self._pool)
        except Exception as error:  # whatever a method's own code raises
            self._forget_half_a_step()
            return f"the capture failed ({_first_line(error)})"
        finally:
            for group in self.optimizer.param_groups:
                group["capturable"] = False
        self._graphs[shapes] = _Captured(graph, values)
        return ""

    def _forget_half_a_step(self) -> None:
        self.optimizer.zero_grad()
        self.method.train()
        if self.scaler.is_enabled():
            self.scaler._per_optimizer_states.clear()
        if self.name == "ddp":
            self.wrapped.reducer._reset_state()

    def _check(self, captured: _Captured, batches: Batches, step: Step) -> Tensor:
        """Takes the step both ways from the same state, and keeps the eager one.

        It is a later step than the captured one, so a number or a batch that the graph froze shows here.
        """
        state, random = self._state(), torch.cuda.get_rng_state(self.device)
        before = {name: tensor.clone() for name, tensor in state.items()}
        self._replay(captured)
        replayed = {name: tensor.clone() for name, tensor in state.items()} | {"losses": captured.values.clone()}

        def eagerly_instead() -> Tensor:
            for name, tensor in state.items():
                tensor.copy_(before[name])
            torch.cuda.set_rng_state(random, self.device)
            return self._eagerly(batches, step)

        try:
            values = eagerly_instead()
        except torch.OutOfMemoryError:
            if self.name == "ddp":  # the other ranks are in the middle of this step
                raise
            values = None
        if values is None:
            captured.graph.reset()
            self._forget_half_a_step()
            self._go_on_unless("there is no room for an eager step beside the graph, to check it with")
            return eagerly_instead()
        part = _differing_part(before | {"losses": torch.zeros_like(values)}, state | {"losses": values}, replayed)
        self._go_on_unless(part and f"its first replay differs from an eager step, in {part}")
        captured.checked = True
        return values

    def _state(self) -> dict[str, Tensor]:
        """All that a step may change. A name's first word is the part of the method that it is judged with."""
        state = {f"{name.partition('.')[0]} {name}": value.detach() for name, value in self.method.named_parameters()}
        state |= dict(self.method.named_buffers())
        for name, parameter in self.trained.items():
            state |= {f"optimiser.{key} {name}": value for key, value in self.optimizer.state[parameter].items()}
        if self.scaler.is_enabled():
            state |= {name: getattr(self.scaler, name) for name in ("_scale", "_growth_tracker")}
        return state

    def _go_on_unless(self, failure: str) -> None:
        """All ranks give up their graphs if any has to."""
        if sum_over_ranks(torch.tensor(float(bool(failure)), device=self.device)):
            self._failure = failure or "it failed on another rank"
            self._graphs.clear()
            _log.warning("graph: %s. Training goes on without a CUDA graph.", self._failure)


def record(graph: torch.cuda.CUDAGraph, work: Callable[[], Any], pool: Any = None) -> Any:
    """Captures `work` on the current stream. If that fails, CUDA is left fit for eager work."""
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()
    pool, device = pool or torch.cuda.graph_pool_handle(), torch.cuda.current_device()
    generator = torch.cuda.default_generators[device]
    untouched = generator.clone_state()
    # Other threads load data and write checkpoints meanwhile.
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        with _refusing_waits():
            result = work()
        graph.capture_end()
    except BaseException:
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            graph.capture_end()
        # A capture that CUDA itself has voided leaves the allocator and the generator believing that it goes on.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device, pool)
        generator.graphsafe_set_state(untouched)
        raise
    return result


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Reading a value then fails in torch, with a clear message, before CUDA voids the capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _tensors(batch: Batch) -> list[Tensor]:
    others = batch.labels, batch.concepts, batch.index, batch.valid, batch.random
    return [*batch.views.values(), *(tensor for tensor in others if tensor is not None)]


def _differing_part(before: dict[str, Tensor], eager: dict[str, Tensor], replayed: dict[str, Tensor]) -> str:
    """The first part in which the two steps differ by more than a small share of what the eager one changed."""
    squares: dict[str, Tensor | float] = defaultdict(float)
    for name, wanted in eager.items():
        error, change = ((wanted.double() - other[name]).square().sum() for other in (replayed, before))
        squares[name.partition(" ")[0]] += error - _TOLERANCE**2 * change
    return next((part for part, excess in squares.items() if not excess <= 0), "")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
