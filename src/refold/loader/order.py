"""Which sample stands at which position of an epoch. It is computed, so it takes no memory and resumes at once."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from refold.data.values import Array

Shuffle = bool | Literal["block"]
BLOCK_FRAMES = 16
_ROUNDS = 8


def permute(positions: Array, count: int, *key: object) -> Array:
    """Where a random permutation of `range(count)` sends these. It is the same on every machine and release."""
    round_keys = np.frombuffer(hashlib.shake_128(repr(key).encode()).digest(8 * _ROUNDS), "<u8")
    half = np.uint64(max(3, (int(count - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)

    def scramble(numbers: Array) -> Array:
        """A Feistel network, which is a permutation of the numbers of `2 * half` bits."""
        left, right = numbers >> half, numbers & low_bits
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> (np.uint64(64) - half))
        return np.asarray((left << half) | right)

    result = scramble(positions.astype(np.uint64))
    # What lands past the end goes round again, which keeps it a permutation.
    while len(outside := np.flatnonzero(result >= count)):
        result[outside] = scramble(result[outside])
    return result.astype(np.int64)


class SampleIndices(NamedTuple):
    """Samples, as equally long arrays."""

    source: Array
    frame: Array
    """Among the frames of the source."""
    epoch: Array
    """How often the source has been gone through before."""


@dataclass(frozen=True)
class Order:
    sizes: Sequence[int]
    """The number of frames in each source."""
    weights: Sequence[float]
    total: int
    """The samples in an epoch, over all ranks."""
    shuffle: Shuffle
    seed: int
    rank: int
    world_size: int
    round_size: int
    """With block shuffle: how many consecutive positions are shuffled among each other."""

    @cached_property
    def per_rank(self) -> int:
        return self.total // self.world_size

    def at(self, positions: Array, epoch: int) -> SampleIndices:
        """The samples at these positions of this rank's epoch. With block shuffle they must lie in one round."""
        total = self.total
        if self.shuffle == "block" and len(positions):
            start = int(positions[0]) // self.round_size * self.round_size
            size = min(self.round_size, self.per_rank - start)
            positions = start + permute(positions - start, size, self.seed, epoch, self.rank, start)
        if self.shuffle:
            drawn = self._shuffled(positions + self.rank * self.per_rank, total, "pass", epoch)
        else:
            drawn = positions * self.world_size + self.rank
            left_out = total - self.per_rank * self.world_size
            drawn += left_out * (drawn >= (total - left_out * (epoch + 1)) % (total - left_out + 1))
        if list(self.sizes) == [total]:
            return SampleIndices(np.zeros_like(drawn), drawn, np.full_like(drawn, epoch))
        # Rounded over all epochs so far, so that no source is short in every one.
        before, after = (share_out(total * epochs, self.weights) for epochs in (epoch, epoch + 1))
        ends = np.cumsum(after - before)
        source = np.searchsorted(ends, drawn, side="right")
        # A source goes on where the last epoch left it, so all its frames are drawn before any is drawn again.
        laps, index = np.divmod(drawn - ends[source] + after[source], np.array(self.sizes)[source])
        for number, lap in set(zip(source.tolist(), laps.tolist(), strict=True)) if self.shuffle else ():
            own = (source == number) & (laps == lap)
            index[own] = self._shuffled(index[own], self.sizes[number], number, lap)
        return SampleIndices(source, index, laps)

    def _shuffled(self, positions: Array, count: int, *key: object) -> Array:
        if self.shuffle != "block":
            return permute(positions, count, self.seed, *key)
        blocks, within = np.divmod(positions, BLOCK_FRAMES)
        whole = blocks < count // BLOCK_FRAMES
        blocks[whole] = permute(blocks[whole], count // BLOCK_FRAMES, self.seed, *key)
        # The blocks start elsewhere in each epoch, so neighbours do not always travel together.
        shift = permute(np.zeros(1), count, "shift", self.seed, *key)
        moved: Array = (blocks * BLOCK_FRAMES + within + shift) % count
        return moved


def share_out(total: int, weights: Sequence[float]) -> Array:
    """Whole numbers that sum to `total`, each within one of its exact share."""
    ends = np.rint(np.cumsum(weights) / np.sum(weights) * total).astype(np.int64)
    return np.asarray(np.diff(ends, prepend=0))
