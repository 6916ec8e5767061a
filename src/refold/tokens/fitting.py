"""Fit columns in one pass over their cells, which may come in any number of chunks."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from refold.data.values import Array, is_boxed
from refold.errors import DataError, UsageError, located
from refold.statistics import Statistics
from refold.tokens.cells import as_floats, as_ints, plain
from refold.tokens.coders import CODERS, CategoryCoder, Coder, FloatCoder, IntCoder
from refold.tokens.columns import ColumnSpec
from refold.tokens.digits import digits_needed, split_digits
from refold.tokens.scalers import Quantile, Quantiles, Robust, Scaler, YeoJohnson

MOST_CATEGORIES = 1_000_000
_PROPOSED_FLOAT_LENGTH = 3


def fit_coders(specs: Sequence[ColumnSpec], chunks: Iterable[Mapping[str, Array]], rounding: str) -> list[Coder]:
    summaries = [_ColumnSummary(spec) for spec in specs]
    ranked = [spec.name for spec in specs if spec.code_type == "float" and spec.transform != "yeo-johnson"]
    places = {name: place for place, name in enumerate(ranked)}
    pooled = Statistics((len(ranked),))
    for chunk in chunks:
        rows = np.full((max((len(chunk[name]) for name in ranked), default=0), len(ranked)), np.nan)
        for summary in summaries:
            with located(field=summary.spec.name):
                numbers = summary.add(chunk[summary.spec.name])
            if summary.spec.name in places:
                rows[: len(numbers), places[summary.spec.name]] = numbers
        pooled.add(rows)
    quantiles = functools.cache(pooled.quantiles)

    def quantiles_of(name: str, fractions: Array) -> Array:
        return quantiles(tuple(fractions))[:, places[name]]

    coders = []
    for summary in summaries:
        with located(field=summary.spec.name), np.errstate(all="ignore"):
            coders.append(summary.coder(functools.partial(quantiles_of, summary.spec.name), rounding))
    return coders


class _ColumnSummary:
    """What a fit must know of one column. It keeps the values only for options that need each of them."""

    def __init__(self, spec: ColumnSpec) -> None:
        self.spec = spec
        self._count = self._missing = 0
        self._ends: list[Any] = []
        self._categories: set[Any] = set()
        self._tallies: list[tuple[Array, Array]] = []

    def add(self, cells: Array) -> Array:
        """Returns the numbers among the cells."""
        if self.spec.code_type == "category":
            self._add_categories(cells)
            return cells
        numbers = as_ints(cells)[0] if self.spec.code_type == "int" else as_floats(cells)
        numbers = numbers[~np.isnan(numbers)]
        self._count += len(numbers)
        self._missing += len(cells) - len(numbers)
        if len(numbers):
            ends = [*self._ends, numbers.min().item(), numbers.max().item()]
            self._ends = [min(ends), max(ends)]
        if not self.spec.fillall or self.spec.transform == "yeo-johnson":
            self._tallies.append(np.unique(numbers, return_counts=True))
        return numbers

    def _add_categories(self, cells: Array) -> None:
        try:
            distinct = set(cells) if is_boxed(cells) else np.unique(cells)
        except TypeError:  # Arrays of no axes are single values too, but have no hash.
            distinct = cells
        for cell in map(plain, distinct):
            if isinstance(cell, float) and math.isinf(cell):
                raise DataError(f"the value {cell} has no code. Replace it with a number, or leave it missing.")
            self._categories.add(cell if isinstance(cell, str | int | float | None) else str(cell))
        if len(self._categories) > MOST_CATEGORIES:
            raise DataError(f"it is past the limit of {MOST_CATEGORIES:,} categories. Leave it out, or tokenize it.")

    def coder(self, quantiles: Quantiles, rounding: str) -> Coder:
        spec = self.spec
        if not (self._count or self._missing or self._categories):
            raise DataError("there are no cells to fit on. Give it some, or leave the column out.")
        if spec.code_type == "category":
            values = sorted(self._categories - {None}, key=lambda value: (isinstance(value, str), value))
            return CategoryCoder(spec, {"values": [*values, None] if None in self._categories else values}, rounding)
        if not self._count:  # Every cell is missing, and still needs its code.
            self._count, self._ends, self._tallies = 1, [0, 0], [(np.zeros(1, np.int64), np.ones(1))]
            quantiles = np.zeros_like
        spec = spec.replace(hasnan=self._missing > 0 if spec.hasnan is None else spec.hasnan)
        spec, state = self._int_state(spec) if spec.code_type == "int" else self._float_state(spec, quantiles)
        coder = CODERS[spec.code_type](spec, state, rounding)
        if spec.fillall:
            return coder
        assert isinstance(coder, IntCoder | FloatCoder)
        digits = split_digits(coder.numbers(self._tally[0])[0], spec.base, coder.digits.length)
        return type(coder)(spec, {**state, "digits": [np.unique(digit).tolist() for digit in digits]}, rounding)

    @functools.cached_property
    def _tally(self) -> tuple[Array, Array]:
        values, counts = (np.concatenate(parts) for parts in zip(*self._tallies, strict=True))
        distinct, where = np.unique(values, return_inverse=True)
        return distinct, np.bincount(where, counts)

    def _int_state(self, spec: ColumnSpec) -> tuple[ColumnSpec, dict[str, Any]]:
        low, high = self._ends
        return self._with_length(spec, digits_needed(high - low, spec.base)), {"minimum": low}

    def _float_state(self, spec: ColumnSpec, quantiles: Quantiles) -> tuple[ColumnSpec, dict[str, Any]]:
        scaler: Scaler
        if spec.transform == "yeo-johnson":
            scaler = YeoJohnson.fit(*self._tally)
        else:
            scaler = Robust.fit(quantiles) if spec.transform == "robust" else Quantile.fit(self._count, quantiles)
        low, high = scaler.scale(np.array(self._ends, np.float64)).tolist()
        if not math.isfinite(high - low + self._ends[1] - self._ends[0]) or 0 < high - low < 1e-280:
            raise DataError(f"float64 cannot scale values from {self._ends[0]} to {self._ends[1]}. Change their unit.")
        whole = _whole_digits(high - low, spec.base)
        spec = self._with_length(spec.replace(code_len=spec.code_len or _PROPOSED_FLOAT_LENGTH), whole)
        fraction_digits = (spec.code_len or 0) - whole
        if Fraction(high - low or 1) * spec.base**fraction_digits >= 2**63 - 1024:
            raise UsageError(f"code_len {spec.code_len} in base {spec.base} is finer than float64. Shorten it.")
        scaled = {"range": self._ends, "scaler": dataclasses.asdict(scaler), "scaled_range": [low, high]}
        return spec, {**scaled, "fraction_digits": fraction_digits}

    def _with_length(self, spec: ColumnSpec, needed: int) -> ColumnSpec:
        if spec.code_len is not None and spec.code_len < needed:
            raise UsageError(
                f"the values from {self._ends[0]} to {self._ends[1]} need code_len {needed} in base {spec.base}, "
                f"and it is {spec.code_len}. Raise one or the other."
            )
        return spec.replace(code_len=spec.code_len or needed)


def _whole_digits(span: float, base: int) -> int:
    """One more than the logarithm of `span`, rounded towards zero. It is counted, so that it is exact."""
    if span >= 1 or span == 0:
        return digits_needed(int(span), base)
    return 2 - digits_needed(int(1 / Fraction(span)), base)
