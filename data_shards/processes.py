"""Worker processes that sit out a job's signals, yet never outlive their parent.

A scheduler signals every process of a job. The trainer needs its workers until it has taken a checkpoint.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from data_shards.errors import WorkerDied

Result = TypeVar("Result")

JOB_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
TASKS_AHEAD = 2
_PARENT_POLL_SECONDS = 0.2


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    from joblib import cpu_count  # only now, so that --help need not wait for it

    return cpu_count()


def has_joined_ranks() -> bool:
    """Whether torch.distributed has started. A fork would then copy NCCL's locks and registered memory."""
    distributed = sys.modules.get("torch.distributed")
    return distributed is not None and distributed.is_available() and distributed.is_initialized()


def map_in_order(
    function: Callable[[int], Result], tasks: Iterable[int], workers: int, prepare: Callable[[], None] | None = None
) -> Generator[Result, None, None]:
    """Yields `function(task)` in order, with at most `TASKS_AHEAD` tasks a worker begun and not yet yielded.

    Workers are forked, so `function` may be any closure; `prepare` runs once in each. With no workers, the
    work is done in this process. Closing the generator ends the workers at once. Where this process must not
    fork, the workers are threads; `fork_server` has processes for that case.
    """
    if workers == 0:
        yield from map(function, tasks)
    elif sys.platform == "linux" and not has_joined_ranks():  # macOS's system libraries do not survive a fork
        yield from _map_in_processes(function, iter(tasks), workers, prepare)
    else:
        yield from map_in_threads(function, iter(tasks), workers)


@contextmanager
def job_signals_held() -> Iterator[None]:
    """Delays the job's signals in this thread. Processes started meanwhile inherit that, from their first moment."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, JOB_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_only(parent: int) -> None:
    """In a process started under `job_signals_held`: exits when `parent` dies or itself sends SIGTERM."""

    def watch() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait({signal.SIGTERM}, _PARENT_POLL_SECONDS)
            if received and received.si_pid == parent:
                break
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def map_in_threads(
    function: Callable[[int], Result], tasks: Iterator[int], workers: int
) -> Generator[Result, None, None]:
    """`map_in_order` with threads."""
    pool = ThreadPoolExecutor(workers)
    try:
        pending = deque(pool.submit(function, task) for task in itertools.islice(tasks, TASKS_AHEAD * workers))
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(function, task) for task in itertools.islice(tasks, 1))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)


class Worker:
    """This end of the pipe to a process that runs `serve_tasks`."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe

    def submit(self, task: int) -> None:
        try:
            self.pipe.send(task)
        except OSError:
            raise self._death() from None

    def result(self) -> Any:
        try:
            result, error = self.pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if error is not None:
            raise error
        return result

    def _death(self) -> WorkerDied:
        return WorkerDied(f"A data worker died{self._status()}. If memory ran out, use fewer workers.")

    def _status(self) -> str:
        return ""


class _ForkedWorker(Worker):
    def __init__(self, function: Callable[[int], Any], prepare: Callable[[], None] | None) -> None:
        pipe, far_end = multiprocessing.Pipe()
        super().__init__(pipe)
        arguments = (function, prepare, far_end, os.getpid())
        self.process = multiprocessing.get_context("fork").Process(target=serve_tasks, args=arguments, daemon=True)
        with job_signals_held():
            self.process.start()
        far_end.close()

    def _status(self) -> str:
        self.process.join()
        return f" with status {self.process.exitcode}"


def _map_in_processes(
    function: Callable[[int], Result], tasks: Iterator[int], count: int, prepare: Callable[[], None] | None
) -> Generator[Result, None, None]:
    workers: list[_ForkedWorker] = []

    def started() -> Iterator[Worker]:
        for _ in range(count):
            workers.append(_ForkedWorker(function, prepare))
            yield workers[-1]

    try:
        yield from map_over_workers(started(), tasks, count)
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
            worker.pipe.close()


def map_over_workers(workers: Iterable[Worker], tasks: Iterator[int], count: int) -> Iterator[Any]:
    """Deals the tasks to `count` workers in turn, and yields the results in order."""
    busy: deque[Worker] = deque()
    for task, worker in zip(itertools.islice(tasks, TASKS_AHEAD * count), itertools.cycle(workers)):
        worker.submit(task)
        busy.append(worker)
    while busy:
        worker = busy.popleft()
        result = worker.result()
        for task in itertools.islice(tasks, 1):
            worker.submit(task)
            busy.append(worker)
        yield result


def serve_tasks(
    function: Callable[[int], Any], prepare: Callable[[], None] | None, pipe: Connection, parent: int
) -> None:
    """A worker's life: it answers tasks until its pipe closes or `parent` dies."""
    gc.freeze()  # collecting the parent's garbage here would run its finalisers, CUDA's among them
    obey_only(parent)
    if prepare:
        prepare()
    with suppress(EOFError, OSError):
        while True:
            task = pipe.recv()
            try:
                pipe.send((function(task), None))
            except Exception as error:
                error.add_note(f"In a data worker:\n{traceback.format_exc()}")
                pipe.send((None, error))
