"""The picture cache: each picture as it is before the first random step, in blocks of raw frames."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from refold.data.column import Column, Reading
from refold.data.field import Field
from refold.data.values import Array, Frames, box, is_boxed, resolve
from refold.errors import DataError, listing, overhear_warnings, warn
from refold.media.warp import resolve_together
from refold.storage.cache import Entry
from refold.utils.progress import show_progress, size_text
from refold.utils.threads import ThreadPool

_BLOCK_BYTES = 32 << 20
_DECODED_BYTES = 16 << 20


class CachedPictures(Column):
    """Gives what `source` gives. A block is its frames' pixels, and then a byte for each that says if it has any."""

    def __init__(self, source: Column, field: Field, length: int, entry: Entry, create: Callable[[], None]) -> None:
        self.field, self.entry, self.create = field, entry, create
        self.frame_bytes = field.nominal_bytes
        self._source, self._length = source, length
        self._block_frames = max(1, _BLOCK_BYTES // self.frame_bytes)
        self.blocks = range(-(-length // self._block_frames))
        self._path = f"{entry.folder}/"

    def _frames_of(self, block: int) -> range:
        return range(block * self._block_frames, min(self._length, (block + 1) * self._block_frames))

    def size_of(self, block: int) -> int:
        return len(self._frames_of(block)) * (self.frame_bytes + 1)

    def has(self, block: int) -> bool:
        return self.entry.has(str(block), self.size_of(block))

    def fill(self, block: int, wait: bool) -> bool:
        """False if another is filling it. A damaged frame is left for the batch that meets it to report."""
        with self.entry.lock(str(block), wait=wait) as is_ours, suppress(DataError):
            if is_ours and not self.has(block):
                with self.entry.writing(str(block)) as file, overhear_warnings(self.entry.keep_warning):
                    present = []
                    for picture in self._decoded(np.array(self._frames_of(block))):
                        present.append(picture is not None)
                        pixels = np.zeros(self.field.fixed_shape, self.field.dtype) if picture is None else picture
                        file.write(np.ascontiguousarray(pixels, self.field.dtype).data)
                    file.write(bytes(present))
        return is_ours

    def _decoded(self, frames: Frames) -> Iterator[Array | None]:
        step = max(1, _DECODED_BYTES // max(1, self._source.frame_bytes))
        for start in range(0, len(frames), step):
            values = Reading().get(self._source, frames[start : start + step])
            resolve_together(values if is_boxed(values) else ())
            yield from map(resolve, values)

    def read(self, frames: Frames, reading: Reading) -> Array:
        pixels = np.empty((len(frames), *self.field.fixed_shape), self.field.dtype)
        missing = [row for row, frame in enumerate(frames.tolist()) if not self._read_into(pixels[row], frame)]
        if not missing:
            return pixels
        cells = box(pixels)
        cells[missing] = box(self._decoded(frames[missing]))
        return cells

    def _read_into(self, pixels: Array, frame: int) -> bool:
        """Not through a map, which would end the process if the file were cut short meanwhile."""
        block, position = divmod(frame, self._block_frames)
        try:
            file = os.open(f"{self._path}{block}", os.O_RDONLY)
        except OSError:
            return False
        try:
            flag = len(self._frames_of(block)) * self.frame_bytes + position
            is_present = os.pread(file, 1, flag) == b"\1"
            return is_present and os.preadv(file, [pixels.data], position * self.frame_bytes) == self.frame_bytes
        finally:
            os.close(file)


def fill_cache(columns: Sequence[CachedPictures], most_bytes: int | None, threads: int) -> None:
    """Decode in order what is not kept yet, as far as there is room."""
    # The cameras of an episode go together, while it is open.
    blocks = sorted(((c, b) for c in columns for b in c.blocks), key=lambda each: each[1] / len(each[0].blocks))
    missing = [(column, block) for column, block in blocks if not column.has(block)]
    if not missing:
        return
    root = columns[0].entry.folder.parents[1]
    total = sum(column.size_of(block) for column, block in blocks)
    sizes = np.cumsum([column.size_of(block) for column, block in missing])
    kept = total - int(sizes[-1])
    try:
        for column in columns:
            column.create()
        room = (shutil.disk_usage(root).free + kept) // 2 if most_bytes is None else most_bytes
        fitting = missing[: int(sizes.searchsorted(room - kept, side="right"))]
        keys = listing(dict.fromkeys(column.field.key for column in columns))
        if len(fitting) < len(missing):
            warn(
                f"the pictures of {keys} take {size_text(total)}, and the cache may take {size_text(room)}. "
                "The rest are decoded in every epoch. Raise `cache_bytes`, or resize them further."
            )
        if fitting:
            print(f"Caching {size_text(int(sizes[len(fitting) - 1]))} of {keys} in {root}.", file=sys.stderr)
            _fill(fitting, threads)
    except OSError as error:
        warn(f"the cache in {root} could not be filled ({error}). What it lacks is decoded in every epoch.")


def _fill(blocks: Sequence[tuple[CachedPictures, int]], threads: int) -> None:
    pool, done = ThreadPool(max(1, threads)), 0
    try:
        with show_progress("blocks") as progress:
            progress(done, len(blocks))
            # Processes that fill one cache each take the blocks that are free, and then wait for the others'.
            left = blocks
            for wait in (False, True):
                taken = []
                for each, is_done in zip(left, pool.map(partial(_fill_block, wait), left), strict=True):
                    taken += [] if is_done else [each]
                    done += is_done
                    progress(done, len(blocks))
                left = taken
    finally:
        pool.shutdown(cancel_futures=True)


def _fill_block(wait: bool, each: tuple[CachedPictures, int]) -> bool:
    return each[0].fill(each[1], wait)
