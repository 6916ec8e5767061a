"""What threads that work through frames need from the system."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, TypeVar

R = TypeVar("R")


class ThreadPool(ThreadPoolExecutor):
    """Runs work in the context of the thread that submits it, so that its warnings go where that thread's do."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="refold")

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        return super().submit(copy_context().run, function, *args, **kwargs)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from giving each frame's buffers back to the system, and faulting them in again for the next.

    It keeps twice as much as the largest block under 32 MiB that it has seen freed, so it is shown one.
    """
    bytes(30 << 20)


@contextmanager
def same_scheduling() -> Iterator[None]:
    """Undo a library's change to the scheduling of this thread, and of the threads that it starts meanwhile."""
    if not hasattr(os, "sched_getscheduler"):
        yield
        return
    usual, older = _scheduling(0), _threads()
    try:
        yield
    finally:
        if (changed := _scheduling(0)) != usual:
            for thread in (*_threads() - older, 0):
                with suppress(ProcessLookupError):  # It has ended.
                    if _scheduling(thread) == changed:
                        os.sched_setscheduler(thread, *usual)


def _scheduling(thread: int) -> tuple[int, os.sched_param]:
    return os.sched_getscheduler(thread), os.sched_getparam(thread)


def _threads() -> set[int]:
    return {int(entry.name) for entry in Path("/proc/self/task").iterdir()}
