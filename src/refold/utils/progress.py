"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(noun: str = "episodes") -> Iterator[Callable[..., None]]:
    """Yields what takes the episodes that are done, their total, and the name of any `phase` before the main one."""
    starts: dict[str, tuple[float, int]] = {}

    def describe(done: int, total: int, phase: str) -> str:
        now = time.monotonic()
        began, done_before = starts.setdefault(phase, (now, done))  # Resumed work must not count towards the rate.
        text = f"{phase} {done:,}/{total:,} {noun}".lstrip()
        if done == done_before or now == began:
            return text
        rate = (done - done_before) / (now - began)
        return f"{text}, {rate:,.1f}/s, {duration_text((total - done) / rate)} left"

    if not sys.stderr.isatty():
        last_line = time.monotonic()

        def log(done: int, total: int, phase: str = "") -> None:
            nonlocal last_line
            text = describe(done, total, phase)
            if (done == total and not phase) or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                print(text, file=sys.stderr, flush=True)

        yield log
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, phase="": bar.update(
            task, completed=done, total=total, description=describe(done, total, phase)
        )


def size_text(count: float) -> str:
    unit = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**unit:.{min(unit, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[unit]}"


def duration_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
