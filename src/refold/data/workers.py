"""What threads that work through frames need from the system."""

from __future__ import annotations

import os


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_freed_memory() -> None:
    """Stop glibc from giving each frame's buffers back to the system, and faulting them in again for the next.

    It keeps twice as much as the largest block under 32 MiB that it has seen freed, so it is shown one.
    """
    bytes(30 << 20)
