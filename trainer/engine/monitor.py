"""What the user watches: the progress bar, TensorBoard, the trackers and the throughput."""

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import psutil
import torch
from rich.console import Console

from data_shards.progress import SECONDS_BETWEEN_LINES, Bar
from trainer.config import Config
from trainer.engine.board import log_concepts, log_settings
from trainer.engine.event_file import WholeSummaryWriter
from trainer.engine.trackers import Trackers
from trainer.evaluation.outputs import Samples
from trainer.recipes.checking import flatten

_log = logging.getLogger(__name__)
_WARM_UP_STEPS = 10


class Throughput:
    """Times the steps after warm-up. Data, logging and checkpoints count; evaluation does not."""

    def __init__(self, device: torch.device, images_per_step: int, steps_left: int) -> None:
        self._device, self._images_per_step = device, images_per_step
        self._warm_up = min(_WARM_UP_STEPS, steps_left // 2)
        self._steps = self._window_steps = 0
        self._waited = self._window_waited = 0.0
        self._start = self._window_start = self._now()

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def count_step(self, waited_for_data: float) -> None:
        self._steps, self._window_steps = self._steps + 1, self._window_steps + 1
        self._waited, self._window_waited = self._waited + waited_for_data, self._window_waited + waited_for_data
        if self._steps == self._warm_up:
            self._warm_up, self._steps, self._waited, self._start = 0, 0, 0.0, self._now()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        began = self._now()
        yield
        pause = self._now() - began
        self._start, self._window_start = self._start + pause, self._window_start + pause

    def window(self) -> dict[str, float]:
        """The figures since the last call."""
        now = self._now()
        figures = self._figures(self._window_steps, self._window_waited, now - self._window_start)
        self._window_steps, self._window_waited, self._window_start = 0, 0.0, now
        return figures

    def overall(self) -> dict[str, float]:
        return self._figures(self._steps, self._waited, self._now() - self._start)

    def _figures(self, steps: int, waited: float, seconds: float) -> dict[str, float]:
        if not steps:
            return {}
        return {
            "images_per_second": steps * self._images_per_step / seconds,
            "seconds_per_step": seconds / steps,
            "data_wait_share": waited / seconds,
        }


def memory_in_use(device: torch.device) -> dict[str, float]:
    """Of this process, in megabytes, under TensorBoard's names."""
    on_device = {"memory/device_mb": torch.cuda.memory_reserved(device) / 1e6} if device.type == "cuda" else {}
    return {"memory/host_mb": psutil.Process().memory_info().rss / 1e6} | on_device


class Monitor:
    """Shows a bar on a terminal and plain lines in a log file. Only the first rank has one."""

    def __init__(self, config: Config, start: int) -> None:
        self._trackers = Trackers(config)
        self.writer = WholeSummaryWriter(Path(config.run_dir, "tensorboard"), start + 1)
        log_settings(self.writer, flatten(config.as_written()))
        self._painter = ThreadPoolExecutor(1, thread_name_prefix="pictures")
        self._drawing: Future[None] | None = None
        self._console = Console(highlight=False)
        self._bar = Bar(self._console, "training", config.steps, start)
        self._steps = config.steps
        self._next_line = 0.0

    def __enter__(self) -> Self:
        self._bar.__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._bar.__exit__()
        self._finish_drawing()
        self.writer.close()
        self._trackers.finish("FINISHED" if kind is None else "KILLED" if kind is KeyboardInterrupt else "FAILED")

    def advance(self) -> None:
        self._bar.advance()

    def log_training(self, step: int, values: Mapping[str, float], speed: Mapping[str, float]) -> None:
        self._write(step, {**values, "speed": speed})
        images, steps = speed["images_per_second"], 1 / speed["seconds_per_step"]
        rate = f"{images:,.0f} images/s" if images else f"{steps:,.0f} steps/s"
        status = f"loss {values['loss/total']:.3f}  {rate}"
        self._bar.advance(0, status)
        if not self._console.is_terminal and time.monotonic() > self._next_line:
            self._next_line = time.monotonic() + SECONDS_BETWEEN_LINES
            left = timedelta(seconds=round((self._steps - step) * speed["seconds_per_step"]))
            print(f"step {step}/{self._steps}  {status}  {left} left", flush=True)

    def log_evaluation(self, step: int, scores: Mapping[str, Any]) -> None:
        self._write(step, scores)
        parts = [
            f"{name.replace('_', ' ')} accuracy {part['accuracy']:.1%}"
            for name, part in scores.items()
            if isinstance(part, Mapping) and "accuracy" in part
        ]
        if unlabelled := scores.get("unlabelled_target"):
            parts.append(f"the commonest answer on the target has {unlabelled['largest_class_share']:.0%}")
        if parts:
            self._console.print(f"step {step}: {', '.join(parts)}", soft_wrap=True, markup=False)

    def draw(self, step: int, samples: Samples, concept_names: Sequence[str]) -> None:
        """Pictures are drawn while training goes on."""
        self._finish_drawing()
        if concept_names:
            self._drawing = self._painter.submit(log_concepts, self.writer, step, samples, concept_names)

    def _finish_drawing(self) -> None:
        drawing, self._drawing = self._drawing, None
        if drawing is not None and (error := drawing.exception()):
            _log.warning("TensorBoard's pictures could not be written: %s", error)

    def _write(self, step: int, values: Mapping[str, Any]) -> None:
        flat = flatten(values).items()
        scalars = {
            key.replace(".", "/"): value for key, value in flat if isinstance(value, float) and key.count(".") < 2
        }
        for key, value in scalars.items():
            self.writer.add_scalar(key, value, step)
        self._trackers.log(step, scalars)
