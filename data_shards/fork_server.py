"""Worker processes for a program that must not fork, as one that has started NCCL or CUDA.

A fresh interpreter is started once, and forks the workers of every later pass within milliseconds.
multiprocessing's own fork server would run the user's script again in each worker.
"""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from data_shards.processes import Worker, job_signals_held, map_over_workers, serve_tasks

Result = TypeVar("Result")


class ForkServer:
    """It imports the module `preload` when it starts, and ends with this process."""

    def __init__(self, preload: str) -> None:
        self._preload = preload
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Returns at once, so that the server's imports run beside the caller's own start."""
        if self.is_running:
            return
        self.stop()
        self._socket, far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", "-m", __name__, str(far_end.fileno()), self._preload]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OMP_NUM_THREADS": "1"}
        with far_end, job_signals_held():  # subprocess uses vfork, which copies nothing of this process
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[far_end.fileno()]
            )

    def stop(self) -> None:
        if self._process is not None:
            self._socket.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def map_in_order(
        self, set_up: Callable[[int], Callable[[int], Result]], shared: int, tasks: Iterable[int], workers: int
    ) -> Generator[Result, None, None]:
        """As `processes.map_in_order`, of the function that `set_up` returns.

        `set_up` is pickled. It runs once, in the server, and is given the file descriptor `shared`.
        """
        self.start()
        pipes, far_ends = zip(*(Pipe() for _ in range(workers)), strict=True)
        try:
            with os.fdopen(os.memfd_create("job"), "w+b") as job:
                pickle.dump(set_up, job)
                job.seek(0)
                with suppress(ConnectionError):  # a dead server shows as dead workers
                    socket.send_fds(self._socket, [b"."], [job.fileno(), shared, *(end.fileno() for end in far_ends)])
            for end in far_ends:
                end.close()
            yield from map_over_workers(map(Worker, pipes), iter(tasks), workers)
        finally:
            for pipe in (*pipes, *far_ends):  # at which a worker ends
                pipe.close()


def _serve(requests: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then clears away the workers that end
    while descriptors := socket.recv_fds(requests, 1, 256)[1]:
        job, shared, *ends = descriptors
        _start_workers(job, shared, [Connection(end) for end in ends])


def _start_workers(job: int, shared: int, pipes: list[Connection]) -> None:
    server = os.getpid()
    with os.fdopen(job, "rb") as file:
        try:
            function = pickle.load(file)(shared)
        except Exception as error:
            function = _raising(error)
    os.close(shared)
    while pipes:
        with pipes.pop() as pipe:
            if os.fork() == 0:
                _work(function, pipe, pipes, server)


def _raising(error: Exception) -> Callable[[int], Any]:
    def function(_: int) -> NoReturn:
        raise error

    return function


def _work(function: Callable[[int], Any], pipe: Connection, others: list[Connection], server: int) -> NoReturn:
    try:
        for other in others:
            other.close()
        serve_tasks(function, None, pipe, server)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


if __name__ == "__main__":
    import_module(sys.argv[2])
    _serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # taking torch apart would only hold up whoever waits for the job's output
