"""The one training loop."""

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch

from trainer.collectives import rank
from trainer.config import Config
from trainer.distributed.meeting import wait_for_first_rank
from trainer.distributed.stopping import Stopped, StopRequests
from trainer.engine.checkpoints import Checkpoint, Checkpoints
from trainer.engine.feed import Feed
from trainer.engine.monitor import Monitor, Throughput, memory_in_use
from trainer.engine.optimizer import learning_rate
from trainer.engine.profiling import tracing
from trainer.engine.selection import Selection
from trainer.engine.stepper import Stepper
from trainer.engine.tally import NonFiniteLoss, Tally
from trainer.errors import TrainingError
from trainer.methods.base import Batches


class Loop:
    def __init__(
        self,
        config: Config,
        stepper: Stepper,
        feed: Feed,
        selection: Selection,
        checkpoints: Checkpoints,
        notes: dict[str, Any],
        step: int,
    ) -> None:
        self.config, self.stepper, self.feed = config, stepper, feed
        self.selection, self.checkpoints, self.notes = selection, checkpoints, notes
        self.step = step
        self._tally = Tally()
        self._names: list[str] = []
        self._status = 0
        self._last_step: torch.cuda.Event | None = None

    @property
    def finished(self) -> bool:
        return self.step >= self.config.steps or self.selection.out_of_patience

    def run(self) -> dict[str, Any]:
        """Trains to the end, and returns how the steps were taken. Raises Stopped if it is asked to stop."""
        with contextlib.closing(self.stepper):
            for _ in () if self.finished else self.steps():
                pass
            if not self.finished:
                raise Stopped(self._status, f"step {self.step}")
            return self.stepper.facts()

    def steps(self) -> Generator[None, None, None]:
        """The same, pausing after each whole step, so that a benchmark can take turns with it."""
        config = self.config
        with contextlib.ExitStack() as stack:
            batches = stack.enter_context(contextlib.closing(self.feed.batches(self.step)))
            stop = stack.enter_context(StopRequests(config.distributed.timeout))
            self._monitor = None
            if rank() == 0:
                self._monitor = stack.enter_context(Monitor(config, self.step))
            self._wait_for_writes()
            images = self.stepper.method.backbone_images(self.feed.batch_sizes)
            self._throughput = Throughput(self.stepper.device, images, config.steps - self.step)
            stack.callback(self.checkpoints.wait)
            traced = None
            if config.profile:
                traced = stack.enter_context(tracing(config.run_dir, config.steps - self.step, self.stepper.device))
            while not self.finished:
                self._take_step(batches)
                stopping = stop.agreed()
                self._between_steps(stopping)
                if stopping and not self.finished:
                    self.checkpoints.wait()
                    self._status = stop.acknowledge()
                    break
                if traced:
                    traced()
                yield
        self._wait_for_writes()

    def _wait_for_writes(self) -> None:
        """Only the first rank writes. The others must not meanwhile enter a collective, whose time-out is short."""
        wait_for_first_rank(self.config.distributed.startup_timeout)

    def _take_step(self, batches: Iterator[Batches]) -> None:
        began = time.perf_counter()
        with torch.profiler.record_function("data"):
            batch = next(batches)
        # The time is lost only if a GPU has run out of work meanwhile.
        waited = time.perf_counter() - began if self._last_step is None or self._last_step.query() else 0.0
        self._seed_dropout()
        values = self.stepper.step(batch, self.feed.step(self.step, self.stepper.method))
        if self.stepper.value_names != self._names:  # a new phase has other losses
            self._log()
            self._names = self.stepper.value_names
        self._tally.add(values)
        if values.is_cuda:
            self._last_step = torch.cuda.current_stream(values.device).record_event()
        self.step += 1
        self._throughput.count_step(waited)
        if self._monitor:
            self._monitor.advance()

    def _seed_dropout(self) -> None:
        """Randomness inside the model depends on the step alone, so a checkpoint needs no generator state."""
        seed = int(np.random.SeedSequence([self.config.seed, self.step, rank()]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.stepper.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _between_steps(self, stopping: bool) -> None:
        config = self.config
        evaluating = self.step % config.eval_every == 0 or self.step == config.steps
        saving = self.step % config.checkpoint_every == 0 or stopping
        if evaluating or saving or self.step % config.log_every == 0:
            self._log()
        if evaluating:
            with self._throughput.paused():
                scores, samples = self.selection.evaluate(self.step)
            if self._monitor:
                self._monitor.log_evaluation(self.step, scores)
                self._monitor.draw(self.step, samples, self.stepper.method.model.concept_names)
            self._wait_for_writes()
        if saving or self.finished:
            self._save()

    def _log(self) -> None:
        try:
            values = self._tally.read(self._names, self.step)
        except NonFiniteLoss as error:
            raise TrainingError(f"{error} {self.checkpoints.advice()}") from None
        self.checkpoints.raise_if_failed()
        if self._monitor and values:
            values["train/learning_rate"] = learning_rate(self.config.optim, self.step - 1, self.config.steps)
            values |= memory_in_use(self.stepper.device)
            self._monitor.log_training(self.step, values, self._throughput.window())
        self._wait_for_writes()

    def _save(self) -> None:
        weights, optimizer = self.stepper.weights(self.stepper.method), self.stepper.optimizer_state()
        self.notes["speed"] = self._throughput.overall() or self.notes.get("speed", {})
        self.notes["ran_with"] = self.notes.get("ran_with", {}) | {"compiled": self.stepper.compiled}
        if rank() == 0:
            notes = self.notes | {"evaluations": list(self.selection.history)}
            self.checkpoints.save(Checkpoint(self.step, weights, optimizer, self.selection.weights, notes))
        self._wait_for_writes()
