"""Move read-only arrays into temporary files, where the system can page them out."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FILE_BYTES = 256 << 20
_ALIGNMENT = 64


class Pager:
    """Many arrays share a file, since each map holds a descriptor. A file goes when its last array does."""

    def __init__(self) -> None:
        self._of_thread = threading.local()

    def __call__(self, array: NDArray[Any]) -> NDArray[Any]:
        """An equal array, or the same one if the disk is full."""
        own = self._of_thread
        try:
            if getattr(own, "process", None) != os.getpid() or own.used + array.nbytes > len(own.map):
                own.process, own.file = None, tempfile.TemporaryFile(prefix="refold-", buffering=0)  # noqa: SIM115
                own.file.truncate(max(_FILE_BYTES, array.nbytes))
                own.process, own.used, own.map = (
                    os.getpid(),
                    0,
                    mmap.mmap(own.file.fileno(), 0, access=mmap.ACCESS_READ),
                )
            if os.pwrite(own.file.fileno(), array.tobytes(), own.used) < array.nbytes:
                return array
        except OSError:
            return array
        start, own.used = own.used, own.used + array.nbytes + -array.nbytes % _ALIGNMENT
        return np.frombuffer(own.map, array.dtype, array.size, start).reshape(array.shape)
