"""Texts and arrays of varying shape in one file: the bytes of each different cell, and then where each one ends."""

from __future__ import annotations

import json
from array import array
from typing import IO, Any

import numpy as np

from refold.data.field import Field
from refold.data.values import Array, box, resolve

CELL_NUMBER = np.dtype(np.uint32)
_MOST_TEXTS_IN_MEMORY = 1 << 16
_SIDE_BYTES = 8


class CellWriter:
    def __init__(self, field: Field, file: IO[bytes]) -> None:
        self._field, self._file = field, file
        self._edges = array("q", [0])
        self._recent: dict[str | None, int] = {}

    def add(self, values: Array) -> Array:
        """The number that stands for each."""
        if self._field.is_numeric:
            return np.array([self._append(self._array_bytes(resolve(cell))) for cell in values], CELL_NUMBER)
        if len(self._recent) > _MOST_TEXTS_IN_MEMORY:
            self._recent.clear()
        texts = values.tolist()
        for text in dict.fromkeys(texts):
            if text not in self._recent:
                self._recent[text] = self._append(json.dumps(text).encode())
        return np.array([self._recent[text] for text in texts], CELL_NUMBER)

    def _array_bytes(self, cell: Array | None) -> bytes:
        if cell is None:
            return b""
        return np.array(np.shape(cell), np.int64).tobytes() + np.asarray(cell, self._field.dtype).tobytes()

    def _append(self, data: bytes) -> int:
        self._file.write(data)
        self._edges.append(self._edges[-1] + len(data))
        return len(self._edges) - 2

    def finish(self) -> dict[str, int]:
        self._file.write(bytes(-self._edges[-1] % _SIDE_BYTES) + self._edges.tobytes())
        return {"count": len(self._edges) - 1, "size": self._file.tell()}


class Cells:
    def __init__(self, field: Field, data: Array, count: int) -> None:
        self._field, self._data = field, data
        self._edges = data[-(count + 1) * _SIDE_BYTES :].view(np.int64)
        are_few_texts = not field.is_numeric and count <= _MOST_TEXTS_IN_MEMORY
        self._all = self._decoded(np.arange(count)) if are_few_texts else None

    def take(self, numbers: Array) -> Array:
        return self._decoded(numbers) if self._all is None else self._all.take(numbers)

    def _decoded(self, numbers: Array) -> Array:
        bounds = zip(self._edges[numbers].tolist(), self._edges[numbers + 1].tolist(), strict=True)
        cells = [self._data[start:stop].tobytes() for start, stop in bounds]
        return box(map(self._array, cells) if self._field.is_numeric else json.loads(b"[%s]" % b",".join(cells)))

    def _array(self, data: bytes) -> Any:
        if not data:
            return None
        shape = np.frombuffer(data, np.int64, len(self._field.shape))
        return np.frombuffer(data[shape.nbytes :], self._field.dtype).reshape(shape.tolist())
