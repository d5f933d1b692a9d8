"""Messages and progress on standard error. Only the first process of a launch speaks."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fastuda.runtime.text import printable

PLAIN_LINE_SECONDS = 15


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


# Markup is off because class and file names are the user's text.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True, quiet=not is_first_process())
stdout = Console(markup=False, emoji=False, highlight=False, quiet=not is_first_process())


def say(message: str) -> None:
    stderr.print(printable(message))


def show(line: str) -> None:
    """A line of results, which may hold the user's names."""
    print(printable(line))


def warn(message: str) -> None:
    stderr.print(printable(f"Warning: {message}"), style="yellow")


class Advance(Protocol):
    def __call__(self, count: int, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int, unit: str, done: int = 0) -> Iterator[Advance]:
    """A bar with rate and time left on a terminal, and an occasional plain line elsewhere."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[status]}", markup=False),
        console=stderr,
        transient=True,
        refresh_per_second=4,
        disable=not stderr.is_terminal,
    )
    task = bar.add_task(title, total=total, completed=done, status="")
    started = printed = time.monotonic()
    position = done

    def advance(count: int, note: str = "") -> None:
        nonlocal position, printed
        position += count
        now = time.monotonic()
        rate = max(position - done, 1) / max(now - started, 1e-6)
        status = f"{rate:.1f} {unit}/s, {timedelta(seconds=round((total - position) / rate))} left  {note}".rstrip()
        bar.update(task, completed=position, status=status)
        if not stderr.is_terminal and now - printed >= PLAIN_LINE_SECONDS:
            say(f"{title} {position}/{total}, {status}")
            printed = now

    with bar:
        yield advance
