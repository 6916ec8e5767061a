"""Read a column's cells, which may be numbers, their text, or missing, without losing a digit."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np

from refold.data.values import Array, box, is_boxed
from refold.errors import DataError, UsageError

INT64 = np.iinfo(np.int64)
_MISSING_TEXTS = ("", "nan", "na")


def as_cells(values: Any) -> Array:
    """One axis of numbers where the caller had an array of them, and of objects otherwise."""
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__") or getattr(values, "ndim", 1) != 1:
        shape = f" of shape {values.shape}" if hasattr(values, "shape") else ""
        raise UsageError(f"it takes a list of cells, not a {type(values).__name__}{shape}. Pass one value per row.")
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biufO" and not np.ma.isMaskedArray(values):
        return np.asarray(values)
    # numpy would turn a nullable column of integers into floats.
    listed = next((getattr(values, name) for name in ("to_pylist", "tolist") if hasattr(values, name)), None)
    return box(listed() if listed else values)


def plain(cell: Any) -> Any:
    """A cell as one of Python's own values, with None for any way of saying that there is none."""
    cell = cell.item() if isinstance(cell, np.generic | np.ndarray) and cell.ndim == 0 else cell
    is_absent = (isinstance(cell, float) and cell != cell) or type(cell).__name__ == "NAType"
    return None if is_absent else cell


def as_floats(cells: Array) -> Array:
    """float64, with NaN for a missing cell."""
    try:
        floats = cells.astype(np.float64, copy=False)
    except (ValueError, TypeError, OverflowError):
        floats = np.array([_float(cell) for cell in cells], np.float64)
    if (infinite := np.isinf(floats)).any():
        raise DataError(f"the value {cells[infinite][0]} has no code. Replace it with a number, or leave it missing.")
    return floats


def as_ints(cells: Array) -> tuple[Array, Array]:
    """The cells that are present, as int64, and which those are."""
    if is_boxed(cells):
        if not all(kind is type(None) or issubclass(kind, int | np.signedinteger) for kind in set(map(type, cells))):
            cells = box(_int(cell) for cell in cells)
        present = np.not_equal(cells, np.array(None))
    else:
        present = ~np.isnan(cells)
    numbers = cells[present]
    if numbers.dtype.kind == "f":
        numbers = as_floats(numbers)
        odd = (numbers != np.rint(numbers)) | (numbers < -(2.0**63)) | (numbers >= 2.0**63)
        if odd.any():
            _int(numbers[odd][0])  # It raises, and says why.
    elif numbers.dtype.kind in "uO" and len(numbers):
        for extreme in (numbers.min(), numbers.max()):
            _int(extreme)  # It raises for one outside int64.
    return numbers.astype(np.int64, copy=False), present


def as_number(cell: Any) -> Decimal | None:
    """One cell, exactly. None if it is missing."""
    cell = plain(cell)
    if cell is None or (isinstance(cell, str) and cell.strip().lower() in _MISSING_TEXTS):
        return None
    try:
        number = Decimal(cell)
    except (ArithmeticError, TypeError, ValueError):
        raise DataError(f"the value {cell!r} is not a number. Fix it, or code the column as a category.") from None
    return None if number.is_nan() else number


def _float(cell: Any) -> float:
    number = as_number(cell)
    return np.nan if number is None else float(number)


def _int(cell: Any) -> int | None:
    number = as_number(cell)
    if number is None:
        return None
    if not INT64.min <= number <= INT64.max:
        raise DataError(f"the value {cell} does not fit in int64. Code the column as a float or a category.")
    if number != number.to_integral_value():
        raise DataError(f"the value {cell} is not a whole number. Round it, or code the column as a float.")
    return int(number)
