"""Timing, peak memory and CSV output, shared by the benchmarks."""

import contextlib
import csv
import ctypes
import fcntl
import gc
import multiprocessing
import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

Work = Callable[[], object]
CPU = torch.device("cpu")
TURN_SECONDS = 0.05


class Timing(NamedTuple):
    """Milliseconds a call."""

    p20: float
    median: float
    p80: float
    samples: int


@contextlib.contextmanager
def _holding_the_machine(how: int) -> Iterator[None]:
    with Path(tempfile.gettempdir(), f"conceptshift-benchmarks-{os.getuid()}.lock").open("w") as file:
        fcntl.flock(file, how)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # workers that were forked meanwhile still have the file open


def shared_machine() -> contextlib.AbstractContextManager[None]:
    """For work that is not timed, such as compiling. Other benchmarks may do theirs meanwhile."""
    return _holding_the_machine(fcntl.LOCK_SH)


def idle_machine() -> contextlib.AbstractContextManager[None]:
    """Waits until no other benchmark is at work, and keeps them all waiting."""
    return _holding_the_machine(fcntl.LOCK_EX)


def rows_from_processes(jobs: Sequence[Callable[[], list[dict]]], file: Path, is_whole: bool) -> None:
    """Runs each job in a process of its own. Until all cases are in, their rows go into a file beside `file`."""
    partial, rows = file.with_suffix(".partial.csv"), {}
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = [pool.submit(job) for job in jobs]
        for future in as_completed(futures):
            if error := future.exception():
                traceback.print_exception(error)
            else:
                rows[future] = future.result()
                write_csv(partial, [row for one in futures for row in rows.get(one, [])])
    if len(rows) < len(jobs):
        raise SystemExit(f"{len(jobs) - len(rows)} of {len(jobs)} cases failed.")
    print((partial.replace(file) if is_whole else partial).read_text())


def seconds(work: Work, device: torch.device = CPU, calls: int = 1) -> float:
    """Wall time a call, the device's queued work included."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    _synchronize(device)
    return (time.perf_counter() - start) / calls


def compare(
    works: Mapping[str, Work],
    device: torch.device = CPU,
    min_seconds: float = 2.0,
    min_rounds: int = 3,
    warm_up: bool = True,
) -> dict[str, Timing]:
    """Times the candidates in turns, so that a drift in the machine's speed touches all alike."""
    if warm_up:
        for work in works.values():
            work()
    # Calls queue up on a GPU as they do in training; waiting after each would time the wait.
    calls = 10 if device.type == "cuda" else 1
    samples: dict[str, list[float]] = {name: [] for name in works}
    rounds, deadline = 0, time.perf_counter() + min_seconds
    while rounds < min_rounds or time.perf_counter() < deadline:
        rounds += 1
        for name, work in works.items():
            turn_ends = time.perf_counter() + TURN_SECONDS
            while time.perf_counter() < turn_ends:
                samples[name].append(1e3 * seconds(work, device, calls))
    return {name: _summarise(times) for name, times in samples.items()}


def peak_megabytes(work: Work, device: torch.device = CPU) -> float | None:
    """The most memory in use during a call, above what was in use before it.

    On the CPU this is the process's resident size, so it sees what native code allocates behind torch's back.
    It is None where the system cannot tell (anywhere but Linux with glibc).
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or reused free memory would go uncounted
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    except OSError:
        return None
    before = _resident_peak_bytes()
    work()
    return max(0, _resident_peak_bytes() - before) / 1e6


def hardware(device: torch.device = CPU) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Writes rows under the union of their keys, with floats cut to four significant digits."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({key: float(f"{x:.4g}") if isinstance(x, float) else x for key, x in row.items()})


def _summarise(times: list[float]) -> Timing:
    p20, median, p80 = np.percentile(times, [20, 50, 80]).tolist()
    return Timing(p20, median, p80, len(times))


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _resident_peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])
