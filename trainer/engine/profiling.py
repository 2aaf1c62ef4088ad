"""The `profile` setting: a trace of a few whole steps, for chrome://tracing or Perfetto."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule

from trainer.collectives import rank

_log = logging.getLogger(__name__)
_SKIPPED, _TRACED = 10, 5


@contextlib.contextmanager
def tracing(run_dir: str, steps_left: int, device: torch.device) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each step. A short run is traced from an earlier step."""
    file = Path(run_dir, "profile", f"rank-{rank()}.json")
    file.parent.mkdir(exist_ok=True)

    def write(finished: profile) -> None:
        finished.export_chrome_trace(str(file))
        _log.info("Wrote a trace of the step to %s", file)

    skipped = max(0, min(_SKIPPED, steps_left - _TRACED))
    turns = schedule(wait=max(0, skipped - 1), warmup=min(1, skipped), active=_TRACED, repeat=1)
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
    with profile(activities=activities, schedule=turns, on_trace_ready=write, record_shapes=True) as profiler:
        yield profiler.step
