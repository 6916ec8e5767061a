"""`map` with threads that work ahead of the caller, but only so far."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from refold.utils.threads import ThreadPool

T = TypeVar("T")
R = TypeVar("R")


def prefetch_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """In order. Each thread is at most one item ahead, and with none it is the plain `map`."""
    if not threads:
        yield from map(function, items)
        return
    pool = ThreadPool(threads)
    ahead: deque[Future[R]] = deque()
    try:
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
