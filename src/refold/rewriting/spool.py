"""What each task has reported, kept on disk so that memory does not grow with the data."""

from __future__ import annotations

import copy
import json
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")

_IN_MEMORY_BYTES = 4 << 20


class Spool(Sequence[T]):
    """One JSON value for each task's number. `parse` makes what is read of it. Threads may use it at once."""

    def __init__(self, length: int, parse: Callable[[Any], T]) -> None:
        self._parse = parse
        self._places = np.zeros((length, 2), np.int64)
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, prefix="refold-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()

    def put(self, number: int, value: Any) -> None:
        data = json.dumps(value).encode()
        with self._lock:
            self._places[number] = self._file.seek(0, 2), self._file.write(data)

    def has(self, number: int) -> bool:
        return bool(self._places[number, 1])

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, number: Any) -> Any:
        start, size = self._places[number].tolist()
        with self._lock:
            self._file.seek(start)
            data = self._file.read(size)
        return self._parse(json.loads(data))

    def view(self, function: Callable[[T], R]) -> Sequence[R]:
        """The same values, each passed through `function` when it is read."""
        view: Spool[Any] = copy.copy(self)
        view._parse = lambda data: function(self._parse(data))
        return view
