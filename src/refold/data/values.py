"""The values that columns hold, and the conversions between their two forms.

Values have the frames on their first axis, then any time axes, and come in one of two forms:

- dense: an ordinary array, whose last axes are the element's;
- boxed: an object array over the leading axes, with one element in each cell. Strings, elements of varying
  shape and pictures are boxed. A cell may hold None (no value) or a `Lazy` element.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refold.data.field import Field

Array = NDArray[Any]
Frames = NDArray[np.int64]


class Lazy:
    """An element whose shape is known before its content is worked out, such as an undecoded JPEG."""

    # It is no ABC, since every element is tested for it and an ABC's `isinstance` runs Python code.
    _array: Array | None = None

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def compute(self) -> Array: ...

    def array(self) -> Array:
        if self._array is None:
            self._array = self.compute()
        return self._array

    def rgbx_decoder(self) -> Callable[[Array], object] | None:
        """For a picture that can be, and is not yet, what decodes it into (H, W, 4) bytes: RGB and a spare."""
        return None


def resolve(element: Any) -> Any:
    return element.array() if isinstance(element, Lazy) else element


def box(elements: Iterable[Any], lead: tuple[int, ...] | None = None) -> Array:
    """Put each element in a cell of its own, whatever its shape."""
    cells = np.fromiter(elements, dtype=object)
    return cells if lead is None else cells.reshape(lead)


def is_boxed(values: Array) -> bool:
    return values.dtype.hasobject


def lead_shape(values: Array, field: Field) -> tuple[int, ...]:
    """The axes of `values` that come before the element's own."""
    return values.shape if is_boxed(values) else values.shape[: values.ndim - len(field.shape)]


def elements(values: Array, field: Field) -> Array:
    """The elements in order, along a single first axis."""
    lead = lead_shape(values, field)
    return values.reshape(math.prod(lead), *values.shape[len(lead) :])


def repeated(values: Array, count: int) -> Array:
    """The values of one frame, for so many frames."""
    return values if len(values) == count else np.broadcast_to(values, (count, *values.shape[1:]))


def dense(values: Array, field: Field) -> Array | None:
    """The dense form, or None where there is none: strings, absent elements, or shapes that differ."""
    if not is_boxed(values):
        return values
    if not field.is_numeric:
        return None
    if values.size == 0:
        return np.empty(values.shape + field.fixed_shape, field.dtype)
    cells = list(map(resolve, values.flat))
    shapes = {cell.shape if isinstance(cell, (np.ndarray, np.generic)) else None for cell in cells}
    if len(shapes) > 1 or None in shapes:
        return None
    stacked = cells[0][None] if len(cells) == 1 else np.stack(cells)
    return None if is_boxed(stacked) else stacked.reshape(values.shape + cells[0].shape)


def concatenate(parts: Sequence[Array], field: Field) -> Array:
    """Runs of frames, each in whichever form, as one."""
    if len(parts) == 1:
        return parts[0]
    if len({(is_boxed(part), part.shape[1:]) for part in parts}) > 1:
        parts = [box(elements(part, field), lead_shape(part, field)) for part in parts]
    return np.concatenate(parts)


def unbox(values: Array, field: Field) -> Any:
    """What a user gets: a fresh array where the elements stack, and nested lists otherwise."""
    stacked = dense(values, field)
    if stacked is not None:
        is_fresh = is_boxed(values) and values.size > 1
        return np.ascontiguousarray(stacked) if is_fresh else _own(stacked)
    return [unbox(row, field) if values.ndim > 1 else _own(resolve(row)) for row in values]


def _own(value: Any) -> Any:
    # A view would keep a whole record alive, and let the user edit what other readers see.
    return np.array(value, order="C") if isinstance(value, np.ndarray) else value


def blank(field: Field, value: int = 0) -> Array:
    """An element to stand in for one that is absent. It has no rows, but a picture has some pixels."""
    sized = field.with_size((32, 32)) if field.is_picture and not field.size else field
    return np.full(sized.fixed_shape, value, field.dtype)


def at_present(values: Array, field: Field) -> Array:
    """Of each frame's window, the step that is the frame itself."""
    for step in field.present:
        values = values[:, step]
    return values
