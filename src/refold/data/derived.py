"""A column that is a plain function of another, for the layers below the transforms."""

from __future__ import annotations

from collections.abc import Callable

from refold.data.column import Column, Reading
from refold.data.values import Array, Frames, box, is_boxed, resolve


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
