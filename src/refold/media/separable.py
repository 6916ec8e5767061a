"""Resample bytes in single precision, as stacks of small matrix products.

The matrix that resamples an axis is zero outside a narrow band. Cut into blocks along that band, it is a stack of
small dense matrices, which one call of `np.matmul` runs through BLAS's vector code without the GIL.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refold.data.values import Array
from refold.media.floats import PRODUCT_LIMIT, round_into, scratch

_TILE_SIDE = 704
"""Larger pictures are worked on in tiles, so that the floats stay in the cache."""
_BLOCK_LENGTHS = range(4, 17, 2)
"""New pixels to a block. BLAS is slower with an odd number."""


class Band(NamedTuple):
    """The weights for a run of new pixels along one axis. Block `i` reads old ones from `start + i * stride` on."""

    blocks: Array
    """(blocks, new values, old values), where a pixel has a value for each channel that lies along this axis."""
    start: int
    stride: int
    old: slice
    """The old pixels that have weight. The blocks may reach further, with zeros."""
    new: slice
    overshoots: bool

    def reach(self, channels: int) -> int:
        """How many old values the blocks span."""
        count, _, width = self.blocks.shape
        return int((count - 1) * self.stride * channels + width)

    def inside(self) -> slice:
        """Where the old pixels lie in that span."""
        return slice(self.old.start - self.start, self.old.stop - self.start)


def bands_of(taps: Array, weights: Array, channels: int) -> list[Band]:
    """One band for each tile. `taps` has a row of old pixels for each new one, and `weights` what each counts."""
    tiles = math.ceil(max(len(taps), np.ptp(taps) + 1) / _TILE_SIDE)
    run = math.ceil(len(taps) / tiles)
    return [_band(taps[at : at + run], weights[at : at + run], at, channels) for at in range(0, len(taps), run)]


def _band(taps: Array, weights: Array, first: int, channels: int) -> Band:
    count = len(taps)
    step = np.ptp((taps * weights).sum(axis=1)) / max(count - 1, 1)

    def layout(length: int) -> tuple[int, int, Array]:
        stride = round(length * step)
        return length, stride, taps - (np.arange(count) // length * stride)[:, None]

    def cost(candidate: tuple[int, int, Array]) -> float:
        # A stride is whole, so blocks drift off the band and must be wider. Short ones repack their input more often.
        length, _, offsets = candidate
        return float((np.ptp(offsets) + 1) * (1 + 4 / (length * channels)))

    length, stride, offsets = min(map(layout, _BLOCK_LENGTHS), key=cost)
    start = int(offsets.min())
    rows = np.zeros((math.ceil(count / length) * length, np.ptp(offsets) + 1), np.float32)
    np.add.at(rows, (np.arange(count)[:, None], offsets - start), weights)
    blocks = np.kron(rows.reshape(-1, length, rows.shape[1]), np.eye(channels, dtype=np.float32))
    old = slice(int(taps.min()), int(taps.max()) + 1)
    return Band(blocks, start, stride, old, slice(first, first + count), bool(weights.min() < 0))


def resample_bytes(image: Array, downs: Sequence[Band], acrosses: Sequence[Band]) -> Array:
    """Blend the rows of (H, W, C) bytes and then their columns, and round once."""
    result = np.empty((downs[-1].new.stop, acrosses[-1].new.stop, image.shape[2]), np.uint8)
    for down in downs:
        for across in acrosses:
            _resample_tile(image[down.old, across.old], down, across, result[down.new, across.new])
    return result


def _resample_tile(tile: Array, down: Band, across: Band, result: Array) -> None:
    height, width, channels = result.shape
    columns = _pieces(across.reach(channels) // channels, down.blocks[0].size * channels)
    rows = _pieces(height, across.blocks[0].size)
    tall, wide = len(down.blocks) * down.blocks.shape[1], len(across.blocks) * across.blocks.shape[1]
    # Beside the picture these hold what earlier ones left, which is finite and meets only weights of zero.
    source = scratch("source", (down.reach(1), math.prod(columns), channels))
    halfway = scratch("halfway", (max(tall, math.prod(rows)), source[0].size))
    blended = scratch("blended", (math.prod(rows), wide))

    source[down.inside(), across.inside()] = tile
    _multiply(down.blocks, down.stride, source.reshape(len(source), -1), halfway, columns[0], axis=0)
    _multiply(across.blocks, across.stride * channels, halfway[: len(blended)], blended, rows[0], axis=1)
    pixels = blended[:height, : width * channels].reshape(result.shape)
    round_into(pixels, result, clip=down.overshoots or across.overshoots)


def _pieces(length: int, block_size: int) -> tuple[int, int]:
    """The number and length of equal pieces that cover `length`, each small enough to multiply by a block."""
    count = math.ceil(length / max(1, PRODUCT_LIMIT // block_size))
    return count, math.ceil(length / count)


def _multiply(blocks: Array, stride: int, source: Array, target: Array, pieces: int, axis: int) -> None:
    """Run the blocks along one axis of a matrix, with the other axis in pieces."""
    count, new, old = blocks.shape
    piece = source.shape[1 - axis] // pieces

    def stack(matrix: Array, length: int, step: int) -> Array:
        along, other = matrix.strides[axis], matrix.strides[1 - axis]
        strides = (piece * other, step * along, along, other)
        return np.ndarray((pieces, count, length, piece), np.float32, matrix, 0, strides)

    np.matmul(blocks, stack(source, old, stride), out=stack(target, new, new))
