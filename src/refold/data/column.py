"""Columns: one element per frame, produced only when someone asks for those frames."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from refold.data.field import Field
from refold.data.values import Array, Frames, box, is_boxed, repeated, resolve

Stored = TypeVar("Stored", bound="StoredColumn")


class Reading:
    """One request for frames. Columns that share an input compute it once within it.

    `sample_seed` maps a frame to the numbers that identify its training sample. Without it, random steps
    are in evaluation mode.
    """

    def __init__(
        self, sample_seed: Callable[[int], tuple[int, ...]] | None = None, given: Mapping[str, Column] | None = None
    ) -> None:
        self.sample_seed = sample_seed
        self.given = given or {}
        """What each `Slot` stands for in this request."""
        self._done: dict[tuple[Column, bytes], Array] = {}

    def get(self, column: Column, frames: Frames) -> Array:
        request = (column, frames.tobytes())
        values = self._done.get(request)
        if values is None:
            values = self._done[request] = column.read(frames, self)
        return values


class Column(ABC):
    """Stateless as far as callers can tell, so that threads may read one column at once."""

    frame_bytes = 0
    """About how much memory producing one frame takes."""
    inputs: Sequence[Column] = ()
    """The columns that it is computed from."""
    is_random = False
    """It draws random numbers itself."""
    is_constant = False
    """Every frame gives the same value, and frame 0 can be read even from an empty episode."""

    @abstractmethod
    def read(self, frames: Frames, reading: Reading) -> Array:
        """The values of `frames`, which may repeat or go backwards. The caller must not edit them."""

    def take(self, frames: Frames) -> Column:
        """A column of these frames only."""
        return self if self.is_constant else _Taken(self, frames)


class ArrayColumn(Column):
    """Values that are already in memory."""

    def __init__(self, values: Array, *, is_constant: bool = False) -> None:
        self.values = values
        self.is_constant = is_constant
        self.frame_bytes = values[:1].nbytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        if self.is_constant:
            return repeated(self.values, len(frames))
        run = as_slice(frames)
        return self.values[frames if run is None else run]


class StoredColumn(Column):
    """It stays itself when frames are left out, so that a writer can still copy it."""

    def __init__(self, field: Field, rows: Frames) -> None:
        self.field = field
        self.rows = rows
        self.frame_bytes = field.nominal_bytes

    def take(self: Stored, frames: Frames) -> Stored:
        taken = copy.copy(self)
        taken.rows = self.rows[frames]
        return taken


class Slot(Column):
    """Stands for a column that each request brings, so that a plan is wired once for all of a robot's frames."""

    def __init__(self, key: str) -> None:
        self.key = key

    def read(self, frames: Frames, reading: Reading) -> Array:
        return reading.given[self.key].read(frames, reading)


class _Taken(Column):
    def __init__(self, source: Column, frames: Frames) -> None:
        self.inputs = [source]
        self.frames = frames
        self.frame_bytes = source.frame_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        return reading.get(self.inputs[0], self.frames[frames])


class Derived(Column):
    """`function` takes the values of some frames, and treats each frame on its own."""

    def __init__(self, source: Column, function: Callable[[Array], Array]) -> None:
        self._source = source
        self._function = function
        self.frame_bytes = source.frame_bytes
        self.is_constant = source.is_constant

    def read(self, frames: Frames, reading: Reading) -> Array:
        return self._function(reading.get(self._source, frames))


def each_array(source: Column, function: Callable[[Array], Array]) -> Column:
    """For a function that takes one element or many alike. Absent elements stay so."""

    def apply(values: Array) -> Array:
        if not is_boxed(values):
            return function(values)
        return box(None if cell is None else function(resolve(cell)) for cell in values)

    return Derived(source, apply)


def as_slice(frames: Frames) -> slice | None:
    """The slice that picks these frames, if they are consecutive. It saves a copy."""
    if len(frames) == 0:
        return slice(0, 0)
    first = int(frames[0])
    consecutive = len(frames) == 1 or bool((frames[1:] - frames[:-1] == 1).all())
    return slice(first, first + len(frames)) if consecutive else None
