"""Whole numbers as fixed runs of digits, where every position has ids of its own."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from refold.data.values import Array
from refold.errors import DataError

Range = tuple[int, int]


def digits_needed(number: int, base: int) -> int:
    length = 1
    while number >= base**length:
        length += 1
    return length


def split_digits(numbers: Array, base: int, length: int) -> list[Array]:
    """The digits of uint64 numbers, most significant first."""
    digits, divisor = [], np.uint64(base)
    for _ in range(length):
        rest = numbers // divisor  # Several times as fast as `divmod`.
        digits.append((numbers - rest * divisor).view(np.int64))
        numbers = rest
    return digits[::-1]


class Digits:
    """The numbers from 0 to `largest`, with ids from 0. Lists run from the most significant position.

    `allowed` holds the digits that have an id at each position. None gives every digit one.
    """

    def __init__(
        self, base: int, length: int, hasnan: bool, allowed: Sequence[Sequence[int]] | None, most: int
    ) -> None:
        self.base, self.length, self.hasnan = base, length, hasnan
        self.largest = min(most, base**length - 1)
        self.allowed = None if allowed is None else [np.array(digits, np.int64) for digits in allowed]
        counts = [base] * length if allowed is None else [len(digits) for digits in allowed]
        counts[0] += hasnan
        # Ids are allocated from the units up, and emitted from the top down.
        self.ranges: list[Range] = list(pairwise(accumulate(reversed(counts), initial=0)))[::-1]

    def encode(self, numbers: Array, present: Array) -> Array:
        """One row of ids for each of `present`. `numbers` has those that are, and each must have a code."""
        ids = np.empty((len(numbers), self.length), np.int64)
        for position, digit in enumerate(split_digits(numbers, self.base, self.length)):
            rank = digit if self.allowed is None else self.allowed[position].searchsorted(digit)
            np.add(rank, self.ranges[position][0], out=ids[:, position])
        if len(numbers) == len(present):
            return ids
        if not self.hasnan:
            raise DataError("a cell is missing (empty or NaN), and has no code. Fix it, or fit with `hasnan: true`.")
        rows = np.tile([stop - 1 for _, stop in self.ranges], (len(present), 1)).astype(np.int64)
        rows[present] = ids
        return rows

    def decode(self, ids: Array) -> tuple[Array, Array]:
        """The numbers that are present, and which those are. Each id must be in its position's range."""
        present = ids[:, 0] < self.ranges[0][1] - self.hasnan
        ids = ids if present.all() else ids[present]
        numbers, base, largest = np.zeros(len(ids), np.uint64), np.uint64(self.base), np.uint64(self.largest)
        for position, (start, _) in enumerate(self.ranges):
            rank = ids[:, position] - start
            digit = (rank if self.allowed is None else self.allowed[position][rank]).view(np.uint64)
            may_overflow = self.largest < self.base ** (position + 1) - 1
            if may_overflow and ((digit > largest) | (numbers > (largest - digit) // base)).any():
                raise DataError("the ids stand for a number past any that this column can hold. Discard the cell.")
            numbers = numbers * base + digit
        return numbers, present

    def nearest(self, numbers: Array) -> Array:
        """For each number, the nearest whose digits all have ids. A tie goes to the lower."""
        if self.allowed is None:
            return numbers
        exact = np.int64 if self.base**self.length < 2**61 else object
        wanted, far = numbers.astype(exact), 2 * self.base**self.length
        below, above = np.full(len(numbers), -far, exact), np.full(len(numbers), far, exact)
        matches = np.ones(len(numbers), bool)
        # Each candidate shares the number's leading digits, and a longer share is always closer.
        for digit, (allowed, unit, least, most) in zip(
            split_digits(numbers, self.base, self.length), self._positions(), strict=True
        ):
            shared, choices = wanted - wanted % (unit * self.base), allowed.astype(exact) * unit
            lower, upper = allowed.searchsorted(digit) - 1, allowed.searchsorted(digit, "right")
            below = np.where(matches & (lower >= 0), shared + choices[lower] + most, below)
            above = np.where(matches & (upper < len(allowed)), shared + choices[upper % len(allowed)] + least, above)
            matches &= upper - lower == 2
        closest = np.where((above - wanted < wanted - below) & (above <= self.largest), above, below)
        return np.asarray(np.where(matches, wanted, closest), np.uint64)

    @property
    def widest_gap(self) -> int:
        """The greatest distance between a number that has a code and the next that has."""
        gaps = (
            int(np.diff(allowed).max(initial=0)) * unit + low - high for allowed, unit, low, high in self._positions()
        )
        return max([1, *gaps])

    def _positions(self) -> list[tuple[Array, int, int, int]]:
        """Each position's digits and worth, and the least and the most that those after it can add."""
        positions, least, most = [], 0, 0
        for power, allowed in enumerate(reversed(self.allowed or [])):
            unit = self.base**power
            positions.append((allowed, unit, least, most))
            least, most = least + int(allowed[0]) * unit, most + int(allowed[-1]) * unit
        return positions[::-1]
