"""Lists of ids as arrays: each on its own, or padded to one width beside a mask."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from refold.data.values import Array, box


def padded(rows: Sequence[Sequence[int]], width: int, fill: int, side: str) -> tuple[Array, Array]:
    flat, lengths = _joined(rows)
    real = real_positions(lengths, width, side)
    ids = np.full(real.shape, fill, np.int64)
    ids[real] = flat
    return ids, real


def real_positions(lengths: Array, width: int, side: str) -> Array:
    """The mask of rows of these lengths, once they are padded on `side`."""
    positions = np.arange(width)
    return (positions[::-1] if side == "left" else positions) < lengths[:, None]


def unpadded(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    """Boxed rows, and their masks, which are true throughout."""
    flat, lengths = _joined(rows)
    ends = np.cumsum(lengths).tolist()
    ids = box([flat[start:end] for start, end in zip([0, *ends], ends, strict=False)])
    true = np.ones(lengths.max(initial=0), bool)
    masks = np.empty(len(true) + 1, object)
    for length in set(lengths.tolist()):
        masks[length] = true[:length]
    return ids, masks[lengths]


def _joined(rows: Sequence[Sequence[int]]) -> tuple[Array, Array]:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    flat: list[int] = []
    for row in rows:
        flat += row
    # struct converts Python's integers faster than numpy does.
    return np.frombuffer(struct.pack(f"{len(flat)}q", *flat), np.int64), lengths
