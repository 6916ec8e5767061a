"""Statistics of each dimension, pooled over any number of frames in bounded memory.

NaN marks a value that is absent, so the count `n` may differ between dimensions. A caller for whom NaN is a fault
checks for it first.
"""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from refold.data.values import Array

LEAST_PIXEL_DEVIATION = 1e-3
"""On a scale of 0 to 1. No camera that shows anything has less."""
_BLOCK_VALUES = 1 << 21
_BLOCK_ROWS = 1 << 17  # So that each of a table's many columns holds little.
_SORTED_AT_ONCE = 1 << 21
_PROBES = 2048


class Moments(NamedTuple):
    """What merges exactly from parts. A dimension with no value has a count, mean and `m2` of 0."""

    n: Array
    min: Array
    max: Array
    mean: Array
    m2: Array
    """The sum of squared distances from the mean."""

    @classmethod
    def of(cls, values: Array) -> Moments:
        """Over the first axis, in float64."""
        columns = np.array(np.moveaxis(values, 0, -1), np.float64, order="C")
        absent = np.isnan(columns)
        has_gaps = absent.any()
        n = np.full(columns.shape[:-1], columns.shape[-1]) - (np.count_nonzero(absent, axis=-1) if has_gaps else 0)
        low, high = np.fmin.reduce(columns, -1, initial=np.inf), np.fmax.reduce(columns, -1, initial=-np.inf)
        with np.errstate(invalid="ignore", over="ignore"):
            if has_gaps:
                columns[absent] = 0
            # A sum's rounding must not give a constant dimension another mean, and with it a variance.
            mean = np.where(n > 0, np.clip(columns.sum(-1) / n, low, high), 0)
            columns -= mean[..., None]
            if has_gaps:
                columns[absent] = 0
            return cls(np.asarray(n), low, high, mean, np.square(columns, out=columns).sum(-1))

    def merge(self, other: Moments) -> Moments:
        """Of both parts together. Merging in another order may change the last bits."""
        n = self.n + other.n
        with np.errstate(invalid="ignore", over="ignore"):
            step, share = other.mean - self.mean, other.n / np.maximum(n, 1)
            m2 = self.m2 + other.m2 + step * share * step * self.n
            return Moments(n, np.fmin(self.min, other.min), np.fmax(self.max, other.max), self.mean + step * share, m2)

    @property
    def std(self) -> Array:
        """As `numpy.std` has it, with no correction for the sample's size."""
        return np.asarray(np.sqrt(self.m2 / np.maximum(self.n, 1)))


class Statistics:
    """Feed it frames with `add`. The results are the same to the bit however the frames were cut into calls.

    Frames that outgrow one block go to a temporary file, unless `quantiles` is False.

    >>> statistics = Statistics((2,))
    >>> statistics.add(np.array([[0, 5], [1, 5]]))
    >>> statistics.add(np.array([[2, 5]]))
    >>> statistics.moments().mean, statistics.quantiles([0.25])
    (array([1., 5.]), array([[0.5, 5. ]]))
    """

    def __init__(self, shape: Sequence[int] = (), dtype: DTypeLike = "float64", *, quantiles: bool = True) -> None:
        self.shape = tuple(shape)
        self._keeps_values = quantiles
        width = math.prod(self.shape)
        rows = min(_BLOCK_ROWS, max(1, _BLOCK_VALUES // max(1, width)))
        self._block = np.empty((rows, width), np.result_type(dtype, np.float32))
        self._filled = 0
        self._earlier = Moments.of(self._block[:0])
        self._file: IO[bytes] | None = None
        self._spilled = 0

    def add(self, values: Array) -> None:
        """`values` ends in `shape`. All axes before that are pooled."""
        lead = values.shape[: values.ndim - len(self.shape)]
        rows = values.reshape(math.prod(lead), self._block.shape[1])
        while len(rows):
            taken, rows = rows[: len(self._block) - self._filled], rows[len(self._block) - self._filled :]
            self._block[self._filled : self._filled + len(taken)] = taken
            self._filled += len(taken)
            if self._filled == len(self._block):
                self._empty_block()

    def moments(self) -> Moments:
        merged = self._earlier.merge(Moments.of(self._block[: self._filled]))
        return Moments(*(part.reshape(self.shape) for part in merged))

    def quantiles(self, fractions: Sequence[float] | Array) -> Array:
        """Exactly `numpy.nanquantile` of the frames in float64, with the fractions on the first axis."""
        assert self._keeps_values, "made with quantiles=False"
        wanted = np.asarray(fractions, np.float64)
        result = np.full((len(wanted), self._block.shape[1]), np.nan)
        for dimension, n in enumerate(self._earlier.n + np.count_nonzero(~np.isnan(self._block[: self._filled]), 0)):
            if n:
                position = wanted * (n - 1)
                rank = position.astype(np.int64)
                neighbours = self._select(dimension, np.concatenate([rank, np.minimum(rank + 1, n - 1)]))
                (low, high), past = neighbours.astype(np.float64).reshape(2, -1), position - rank
                with np.errstate(invalid="ignore", over="ignore"):
                    gap = np.where(low == high, 0, high - low)
                    result[:, dimension] = np.where(past < 0.5, low + gap * past, high - gap * (1 - past))
        return result.reshape(len(wanted), *self.shape)

    def _empty_block(self) -> None:
        columns = np.array(self._block.T, order="C")
        self._earlier = self._earlier.merge(Moments.of(columns.T))
        self._filled = 0
        if self._keeps_values:
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="refold-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            columns.sort()
            self._file.seek(self._spilled * columns.nbytes)
            try:
                self._file.write(columns.data)
            except OSError as error:  # The file has no name, and the user must know which disk is full.
                raise OSError(error.errno, error.strerror, f"{tempfile.gettempdir()} (TMPDIR)") from None
            self._spilled += 1

    def _sorted_runs(self, dimension: int) -> Iterator[Array]:
        column_bytes = self._block[:, 0].nbytes
        for number in range(self._spilled):
            assert self._file is not None
            self._file.seek(number * self._block.nbytes + dimension * column_bytes)
            yield np.frombuffer(self._file.read(column_bytes), self._block.dtype)
        yield np.sort(self._block[: self._filled, dimension])

    def _select(self, dimension: int, ranks: Array) -> Array:
        """The values that sorting the whole dimension would put at `ranks`."""
        if self._spilled * len(self._block) + self._filled <= _SORTED_AT_ONCE:
            # The stable sort finds the runs, and only merges them.
            return np.asarray(np.sort(np.concatenate([*self._sorted_runs(dimension)]), kind="stable")[ranks])
        # Each round counts the values up to some evenly spaced floats, and keeps the gap that holds the rank.
        # There are only so many floats, so the number of rounds does not depend on the data.
        ends = _reorder(np.array([-np.inf, np.inf], self._block.dtype))
        low, high = np.full(len(ranks), ends[0]), np.full(len(ranks), ends[1])
        steps = np.arange(1, max(16, _PROBES // len(ranks)) + 1, dtype=low.dtype)
        rows = np.arange(len(ranks))
        while (low < high).any():
            stride = (high - low) // steps[-1]
            probes = np.minimum(low[:, None] + stride[:, None] * steps + (steps - 1), high[:, None])
            floats = _reorder(probes, back=True).view(self._block.dtype)
            counts = sum(run.searchsorted(floats, "right") for run in self._sorted_runs(dimension))
            first = np.argmax(counts > ranks[:, None], axis=1)
            low, high = np.where(first > 0, probes[rows, first - 1] + 1, low), probes[rows, first]
        return np.asarray(_reorder(low, back=True).view(self._block.dtype) + 0)  # The sum turns -0.0 into 0.0.


def _reorder(values: Array, *, back: bool = False) -> Array:
    """The bits of floats as unsigned integers in the same order, or the reverse."""
    bits = values.view(f"u{values.itemsize}")
    sign = bits.dtype.type(1 << (8 * values.itemsize - 1))
    return np.where((bits >= sign) != back, ~bits, bits ^ sign)
