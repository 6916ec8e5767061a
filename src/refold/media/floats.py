"""What the kernels that work on bytes in single precision share."""

from __future__ import annotations

import math
import threading

import numpy as np

from refold.data.values import Array

PRODUCT_LIMIT = 1 << 18
"""OpenBLAS hands a product of more multiplications than this to its own threads, which would compete with ours."""
_MOST_KEPT = 1 << 21
_BLACK, _WHITE = np.float32(0), np.float32(255)
_of_thread = threading.local()


def scratch(name: str, shape: tuple[int, ...]) -> Array:
    """Floats that this thread reuses under `name`, since faulting fresh pages in takes longer than the arithmetic.

    They hold zeros, or whatever was last written to them.
    """
    size, kept = math.prod(shape), vars(_of_thread)
    if size > _MOST_KEPT:
        return np.zeros(shape, np.float32)
    if name not in kept or kept[name].size < size:
        kept[name] = np.zeros(size, np.float32)
    return np.ndarray(shape, np.float32, kept[name])


def round_into(floats: Array, result: Array, *, clip: bool) -> None:
    """Write the nearest bytes. `floats` is overwritten."""
    if clip:
        floats.clip(_BLACK, _WHITE, out=floats)
    np.rint(floats, out=result, casting="unsafe")
