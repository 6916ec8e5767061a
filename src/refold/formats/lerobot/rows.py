"""The data files, read a block of rows at a time."""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Collection, Iterator
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from refold.data.field import Field
from refold.data.values import Array, Frames
from refold.errors import DataError
from refold.formats.lerobot.arrow import from_arrow, parquet
from refold.storage import Location
from refold.utils.lru import SizedCache

_BLOCK_BYTES = 4 << 20
_CACHED_BYTES = 32 << 20
_FOOTER_GROWTH = 8  # Parsed, against stored.


class RowFile:
    """One data file's footer. Small row groups are read together, as a block."""

    def __init__(self, folder: Location, name: str) -> None:
        self.name, self.location = name, folder / name
        with parquet(self.location) as file:
            self.footer = file.metadata
            self.columns = set(file.schema_arrow.names)
        groups = [self.footer.row_group(number) for number in range(self.footer.num_row_groups)]
        self.size = _FOOTER_GROWTH * int(self.footer.serialized_size)
        self.length = int(self.footer.num_rows)
        self.first_groups, filled = [0], 0
        for number, group in enumerate(groups):
            if filled and filled + group.total_byte_size > _BLOCK_BYTES:
                self.first_groups.append(number)
                filled = 0
            filled += group.total_byte_size
        self.first_groups.append(len(groups))
        ends = [0, *accumulate(group.num_rows for group in groups)]
        self.first_rows = [ends[group] for group in self.first_groups]

    @functools.cached_property
    def episodes(self) -> dict[int, range | None]:
        """The rows of each episode number. None where they are not together."""
        if "episode_index" not in self.columns:
            raise DataError("it has no column 'episode_index', so its episodes cannot be found.", file=self.location)
        with parquet(self.location, self.footer) as file:
            column = file.read(["episode_index"], use_threads=False).column(0)
        numbers = from_arrow(_whole(column), Field("episode_index", dtype="int64"))
        found: dict[int, range | None] = {}
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]):
            if start < stop:
                found[int(numbers[start])] = None if numbers[start] in found else range(start, stop)
        return found

    def parts(self, rows: Frames) -> Iterator[tuple[int, Frames]]:
        """These rows in their order, as runs within one block: its number, and the positions in it."""
        first = min(bisect.bisect_right(self.first_rows, rows.min() if len(rows) else 0), len(self.first_rows) - 1) - 1
        if not len(rows) or rows.max() < self.first_rows[first + 1]:
            yield first, rows - self.first_rows[first]
            return
        blocks = np.searchsorted(self.first_rows, rows, side="right") - 1
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]):
            yield int(blocks[start]), rows[start:stop] - self.first_rows[blocks[start]]


class Block:
    def __init__(self, table: Any) -> None:
        self._table = table
        self._values: dict[str, Array] = {}
        self.size = int(table.get_total_buffer_size())

    def arrow(self, key: str) -> Any:
        return self._table.column(key)

    def values(self, field: Field) -> Array:
        if field.key not in self._values:
            self._values[field.key] = from_arrow(_whole(self.arrow(field.key)), field)
        return self._values[field.key]


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class Rows:
    """Keeps the latest blocks up to a size, and for each thread the block of each large column that it is at.

    All datasets share that room, so that merging or mixing many takes no more of it than reading one.
    """

    _files = SizedCache[RowFile](_CACHED_BYTES, lambda file: file.size)
    _blocks = SizedCache[Block](_CACHED_BYTES, lambda block: block.size)
    _of_thread = threading.local()

    def __init__(self, folder: Location) -> None:
        self.large: Collection[str] = ()
        """The columns that are read on their own. All the others are read together."""
        self._folder = folder

    def file(self, name: str) -> RowFile:
        return self._files.get((self, name), lambda: RowFile(self._folder, name))

    def block(self, file: RowFile, number: int, key: str) -> Block:
        if key not in file.columns:
            raise DataError("the file lacks this column, which the first file has. Fix it.", file=file.location)
        group = key if key in self.large else ""
        wanted, held = (self, file.name, number, group), vars(self._of_thread)
        if group not in held or held[group][0] != wanted:
            held.pop(group, None)
            held[group] = wanted, self._blocks.get(wanted, lambda: self._read(file, number, group))
        block: Block = held[group][1]
        return block

    def _read(self, file: RowFile, number: int, group: str) -> Block:
        columns = [group] if group else [name for name in file.columns if name not in self.large]
        with parquet(file.location, file.footer) as opened:
            groups = range(*file.first_groups[number : number + 2])
            return Block(opened.read_row_groups(groups, columns, use_threads=False))

    def close(self) -> None:
        self._files.clear()
        self._blocks.clear()
        Rows._of_thread = threading.local()
