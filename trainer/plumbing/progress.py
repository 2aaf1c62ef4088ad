"""Shows how far long work has come and how long it will take: a bar on a terminal, and lines in a log file."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_SECONDS_BEFORE_A_LINE, _SECONDS_BETWEEN_LINES = 2, 15


@contextlib.contextmanager
def progress(title: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each further amount of work done. It writes to the error stream."""
    console = Console(stderr=True, highlight=False, markup=False, quiet=not shown)
    columns = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2)
    task, began = bar.add_task(title, total=total), time.monotonic()
    done, next_line = 0, began + _SECONDS_BEFORE_A_LINE

    def advance(amount: int) -> None:
        nonlocal done, next_line
        done, now = min(total, done + amount), time.monotonic()
        bar.update(task, completed=done)
        if not console.is_terminal and now > next_line and done:
            next_line = now + _SECONDS_BETWEEN_LINES
            left = timedelta(seconds=round((now - began) * (total - done) / done))
            console.print(f"{title} {done:,}/{total:,}  {left} left", soft_wrap=True)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield advance


@contextlib.contextmanager
def waiting(title: str, shown: bool = True) -> Iterator[None]:
    """For work that cannot be counted: says what it is if it takes long, and then for how long it has gone on."""
    done, began = threading.Event(), time.monotonic()

    def speak() -> None:
        pause = _SECONDS_BEFORE_A_LINE
        while not done.wait(pause):
            print(f"{title}... {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
            pause = _SECONDS_BETWEEN_LINES

    if shown:
        threading.Thread(target=speak, daemon=True).start()
    try:
        yield
    finally:
        done.set()
