"""Shows how far long work has come and how long it will take: a bar on a terminal, and lines in a log file."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from data_shards.errors import plain

SECONDS_BEFORE_A_LINE, SECONDS_BETWEEN_LINES = 2, 15
_SECONDS_BETWEEN_DRAWINGS = 0.25


class Bar:
    """Draws only when it advances. A thread of its own could hold a lock just as workers are forked."""

    def __init__(self, console: Console, title: str, total: int | None, done: int = 0) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        self._bar = Progress(*columns, TimeRemainingColumn(), console=console, transient=True, auto_refresh=False)
        self._task = self._bar.add_task(plain(title), total=total, completed=done)
        self._is_shown, self._next_drawing = console.is_terminal, 0.0

    def __enter__(self) -> "Bar":
        if self._is_shown:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_shown:
            self._bar.stop()

    def advance(self, amount: int = 1, title: str | None = None) -> None:
        is_due = self._is_shown and time.monotonic() > self._next_drawing
        self._bar.update(self._task, advance=amount, description=title, refresh=is_due)
        if is_due:
            self._next_drawing = time.monotonic() + _SECONDS_BETWEEN_DRAWINGS


@contextlib.contextmanager
def progress(title: str, total: int | None, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives the function to call with each further amount of work done. It writes to the error stream."""
    console, began = Console(stderr=True, highlight=False, markup=False, quiet=not shown), time.monotonic()
    done, next_line = 0, began + SECONDS_BEFORE_A_LINE

    def advance(amount: int) -> None:
        nonlocal done, next_line
        amount, now = amount if total is None else min(amount, total - done), time.monotonic()
        done += amount
        bar.advance(amount)
        if not console.is_terminal and now > next_line and done:
            next_line = now + SECONDS_BETWEEN_LINES
            rest = (
                f"/{total:,}  {timedelta(seconds=round((now - began) * (total - done) / done))} left" if total else ""
            )
            console.print(f"{plain(title)} {done:,}{rest}", soft_wrap=True)

    with Bar(console, title, total) as bar:
        yield advance


@contextlib.contextmanager
def waiting(title: str, shown: bool = True) -> Iterator[None]:
    """Says what the work is if it takes long, and for how long it has gone on."""
    done, began = threading.Event(), time.monotonic()

    def speak() -> None:
        pause = SECONDS_BEFORE_A_LINE
        while not done.wait(pause):
            print(f"{title}... {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
            pause = SECONDS_BETWEEN_LINES

    if shown:
        threading.Thread(target=speak, daemon=True).start()
    try:
        yield
    finally:
        done.set()
