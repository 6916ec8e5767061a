"""One fitted column: cells to ids that start at 0, and back. Each is made from plain JSON state."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from refold.data.values import Array, box, is_boxed
from refold.errors import DataError, suggest, warn
from refold.tokens.cells import INT64, as_floats, as_ints, as_number, plain
from refold.tokens.columns import ColumnSpec
from refold.tokens.digits import Digits, Range
from refold.tokens.scalers import SCALERS, Quantile, YeoJohnson

MISSING_TEXT = "nan"
_EPSILON = float(np.finfo(np.float64).eps)


class Coder(ABC):
    ranges: list[Range]

    def __init__(self, spec: ColumnSpec, state: Mapping[str, Any], rounding: str) -> None:
        self.spec, self.state, self.rounding = spec, state, rounding

    @abstractmethod
    def encode(self, cells: Array) -> Array: ...

    @abstractmethod
    def decode(self, ids: Array) -> Array:
        """Each id must be in its position's range."""

    def texts(self, ids: Array) -> list[str | None]:
        return [None if cell is None else str(cell) for cell in self.decode(ids).tolist()]

    def snapped(self, cells: Array) -> Array:
        """Which cells have no code of their own, and get their nearest neighbour's."""
        return np.zeros(len(cells), bool)

    @property
    def bound(self) -> float:
        """The most that a round trip changes a value within the fitted range."""
        return 0.0


class _NumberCoder(Coder):
    def _lay_out(self, most: int) -> None:
        spec = self.spec
        self.digits = Digits(spec.base, spec.code_len or 0, bool(spec.hasnan), self.state.get("digits"), most)
        self.ranges = self.digits.ranges

    @abstractmethod
    def numbers(self, cells: Array) -> tuple[Array, Array]:
        """The uint64 that each present cell is written as, and which cells are present."""

    def encode(self, cells: Array) -> Array:
        wanted, present = self.numbers(cells)
        numbers = self.digits.nearest(wanted)
        if numbers is not wanted and (numbers != wanted).any():
            warn(
                f"column {self.spec.name!r}: some values have digits that the fit did not see, and get the code of "
                "the nearest value that has one. Fit with `fillall: true` to give them their own."
            )
        return self.digits.encode(numbers, present)

    def snapped(self, cells: Array) -> Array:
        wanted, present = self.numbers(cells)
        snapped = present.copy()
        snapped[present] = self.digits.nearest(wanted) != wanted
        return snapped

    def _out_of_range(self, value: Any, least: Any, most: Any) -> DataError:
        remedy = "Fit on data that holds it" + (", or raise code_len." if value > least else ".")
        return DataError(f"the value {value} is outside {least} to {most}, which the codes cover. {remedy}")


class IntCoder(_NumberCoder):
    def __init__(self, spec: ColumnSpec, state: Mapping[str, Any], rounding: str) -> None:
        super().__init__(spec, state, rounding)
        self.minimum = int(state["minimum"])
        self._offset = np.array(self.minimum, np.int64).view(np.uint64)
        self._lay_out(INT64.max - self.minimum)

    def numbers(self, cells: Array) -> tuple[Array, Array]:
        values, present = as_ints(cells)
        maximum = self.minimum + self.digits.largest
        if (outside := (values < self.minimum) | (values > maximum)).any():
            raise self._out_of_range(values[outside][0], self.minimum, maximum)
        # Unsigned arithmetic wraps, so it is exact for a span past 2**63.
        return values.view(np.uint64) - self._offset, present

    def decode(self, ids: Array) -> Array:
        numbers, present = self.digits.decode(ids)
        values: Array = (numbers + self._offset).view(np.int64)
        if len(values) == len(present):
            return values
        cells = np.full(len(present), None)
        cells[present] = values.astype(object)
        return cells

    @property
    def bound(self) -> float:
        return float(self.digits.widest_gap // 2)


class FloatCoder(_NumberCoder):
    def __init__(self, spec: ColumnSpec, state: Mapping[str, Any], rounding: str) -> None:
        super().__init__(spec, state, rounding)
        self.scaler = SCALERS[spec.transform](**state["scaler"])
        self.range = [float(end) for end in state["range"]]
        self.low, self.high = (float(end) for end in state["scaled_range"])
        self.steps = float(Fraction(spec.base) ** int(state["fraction_digits"]))
        """Codes per unit of the scaled value."""
        self._lay_out(INT64.max)

    def numbers(self, cells: Array) -> tuple[Array, Array]:
        values = as_floats(cells)
        present = ~np.isnan(values)
        values = values if present.all() else values[present]
        with np.errstate(all="ignore"):
            exact = (self.scaler.scale(values) - self.low) * self.steps
        numbers = np.rint(exact) if self.rounding == "nearest" else np.trunc(exact)
        if len(values) and not (numbers.min() >= 0 and numbers.max() <= self._last):
            # Rounding up must not cost a value the code that it had, nor a last bit the fitted maximum its own.
            covered = (numbers >= 0) & (exact <= max(self._last + 1, (self.high - self.low) * self.steps))
            if not covered.all():
                least, most = self._values(np.array([0, self._last]))
                raise self._out_of_range(values[~covered][0], *(float(f"{end:.6g}") for end in (least, most)))
            numbers = np.minimum(numbers, self._last)
        return numbers.astype(np.int64).view(np.uint64), present

    def decode(self, ids: Array) -> Array:
        numbers, present = self.digits.decode(ids)
        values = self._values(numbers)
        if not np.isfinite(values).all():
            raise DataError(f"the ids {ids[present][~np.isfinite(values)][0]} stand for no number. Discard the cell.")
        if len(values) == len(present):
            return values
        cells = np.full(len(present), np.nan)
        cells[present] = values
        return cells

    def texts(self, ids: Array) -> list[str | None]:
        """With the digits that it takes to be within a twentieth of the way to a neighbouring code."""
        values = self.decode(ids)
        numbers, present = self.digits.decode(ids)
        gaps = np.zeros(len(values))
        gaps[present] = np.fmin(*(np.abs(self._values(numbers + side) - values[present]) for side in (-1.0, 1.0)))
        return [
            None if value != value else repr(round(value, math.ceil(1 - math.log10(gap))) + 0.0 if gap else value)
            for value, gap in zip(values.tolist(), np.nan_to_num(gaps).tolist(), strict=True)
        ]

    @cached_property
    def bound(self) -> float:
        span, gap = (self.high - self.low) * self.steps, self.digits.widest_gap
        # What float64 loses on the way there and back, in codes. A flat stretch of the scaler magnifies it.
        offset = abs(self.scaler.mean / self.scaler.std) if isinstance(self.scaler, YeoJohnson) else 0
        float_error = 16 * _EPSILON * (abs(self.low) + abs(self.high) + offset) * self.steps
        # Where digits have no id, a value is rounded to a whole number first, and then moved to one that has.
        to_nearest = (gap + 1) / 2 if gap > 1 else 0.5
        reach = float_error + (gap if self.rounding == "floor" else to_nearest)
        # A steady change of slope puts the widest step at an end, and otherwise it touches a corner.
        corners = self.scaler.corners * self.steps if isinstance(self.scaler, Quantile) else np.array([0, span])
        top = min(self._last, np.rint(span) if self.rounding == "nearest" else np.trunc(span))
        starts = np.clip(np.concatenate([corners, corners - reach, [top - reach]]), 0, span)
        stops = np.minimum(starts + reach, max(span, top))
        least, most = self.range
        steps = self._values(np.append(stops, top)) - np.append(self._values(starts), most)
        return 0.0 if least == most else float(np.abs(steps).max()) + 128 * _EPSILON * max(-least, most)

    @cached_property
    def _last(self) -> float:
        """The largest code that stands for a number. A power transform may reach infinity before the digits end."""
        low, high = 0, min(self.digits.largest, 2**63 - 1024)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if np.isfinite(self._values(np.array([middle]))[0]) else (low, middle - 1)
        return float(low) if float(low) <= low else math.nextafter(float(low), 0)

    def _values(self, numbers: Array) -> Array:
        with np.errstate(all="ignore"):
            values = self.scaler.unscale(numbers / self.steps + self.low)
        values[numbers == 0] = self.range[0]  # To the bit, which a constant column needs.
        return values


class CategoryCoder(Coder):
    """`values` are in the order of their ids. None, for a missing cell, is last if it is there."""

    def __init__(self, spec: ColumnSpec, state: Mapping[str, Any], rounding: str) -> None:
        super().__init__(spec, state, rounding)
        self._values = box(state["values"])
        self.ranges = [(0, len(self._values))]
        by_text = {MISSING_TEXT if value is None else str(value): id for id, value in enumerate(self._values)}
        self._ids: dict[Any, int] = by_text | {value: id for id, value in enumerate(self._values)}

    def encode(self, cells: Array) -> Array:
        if not is_boxed(cells):
            distinct, where = np.unique(cells, return_inverse=True)
            return np.array([self._id(cell) for cell in distinct], np.int64)[where, None]
        try:
            return np.fromiter(map(self._ids.__getitem__, cells), np.int64, len(cells))[:, None]
        except (KeyError, TypeError):
            return np.fromiter(map(self._id, cells), np.int64, len(cells))[:, None]

    def decode(self, ids: Array) -> Array:
        return np.asarray(self._values[ids[:, 0]])

    def _id(self, cell: Any) -> int:
        cell = plain(cell)
        spellings: list[Any] = [cell if isinstance(cell, str | int | float | None) else str(cell)]
        spellings.append(MISSING_TEXT if cell is None else str(cell))
        if isinstance(cell, str):
            with suppress(DataError):
                spellings.append(as_number(cell))
        for spelling in spellings:
            if spelling in self._ids:
                return self._ids[spelling]
        if cell is None:
            raise DataError("a cell is missing, and none was in the fit. Fix it, or fit on data that has one.")
        known = (str(value) for value in self._values[:1000] if value is not None)
        raise DataError(f"the category {cell!r} was not in the fit. {suggest(cell, known)} If it is new, fit again.")


CODERS: dict[str, type[Coder]] = {"int": IntCoder, "float": FloatCoder, "category": CategoryCoder}
