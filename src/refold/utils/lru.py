"""A cache that is bounded by the size of what it holds, which `functools.lru_cache` cannot be."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class SizedCache(Generic[T]):
    """It lives as long as the process. Two threads that miss the same key at once both make its value."""

    def __init__(self, most_bytes: int, size_of: Callable[[T], int]) -> None:
        self.most_bytes, self._size_of = most_bytes, size_of
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._bytes = 0
        self._renew_lock()
        _CACHES.add(self)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        value = make()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, self._size_of(value)
                self._bytes += self._entries[key][1]
            value = self._entries[key][0]
            while self._bytes > self.most_bytes and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._bytes = 0


_CACHES: WeakSet[SizedCache[Any]] = WeakSet()


def _renew_locks() -> None:
    for cache in _CACHES:
        cache._renew_lock()


if hasattr(os, "register_at_fork"):  # A child must not wait for a thread that it did not inherit.
    os.register_at_fork(after_in_child=_renew_locks)
