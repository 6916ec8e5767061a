"""The data files, read a block of rows at a time."""

from __future__ import annotations

import bisect
import functools
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from refold.data.column import as_slice
from refold.data.field import Field
from refold.data.values import Array, Frames
from refold.errors import DataError, warn
from refold.formats.lerobot.arrow import from_arrow, parquet, whole
from refold.formats.lerobot.footers import Recovered, declared_schema, recover
from refold.storage import FileInfo, Location
from refold.utils.lru import SizedCache

_FIRST_ROWS = 8
_BLOCK_BYTES = 4 << 20
_CACHED_BYTES = 32 << 20
_FOOTER_GROWTH = 8  # Parsed, against stored.


def data_files(files: Mapping[str, FileInfo]) -> list[str]:
    return [name for name in files if name.startswith("data/") and name.endswith(".parquet")]


class RowFile:
    """One data file's footer. Small row groups are read together, as a block."""

    def __init__(self, folder: Location, name: str, recovered: Recovered | None = None) -> None:
        self.name, self.location = name, folder / name
        self.is_recovered = recovered is not None
        self.is_accounted_for = False
        self.cut_episode = recovered.cut_episode if recovered else None
        with parquet(self.location, recovered.footer if recovered else None) as file:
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
            column = whole(file.read(["episode_index"], use_threads=False), self.length).column(0)
        if column.null_count:
            raise DataError("some rows have no 'episode_index'. Fix the file.", file=self.location)
        numbers = from_arrow(_joined(column), Field("episode_index", dtype="int64"))
        found: dict[int, range | None] = {}
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]):
            if start < stop:
                found[int(numbers[start])] = None if numbers[start] in found else range(start, stop)
        return found

    def first_values(self) -> dict[str, Any]:
        """A few rows of each column."""
        with parquet(self.location, self.footer) as file:
            batch = next(file.iter_batches(_FIRST_ROWS, use_threads=False), ())
            whole(batch, len(batch) or self.length)
            return dict(zip(batch.schema.names, batch.columns, strict=True))  # type: ignore[union-attr]

    def parts(self, rows: Frames) -> Iterator[tuple[int, Frames | slice]]:
        """These rows in their order, as runs within one block: its number, and the positions in it."""
        run = as_slice(rows)
        low, high = (run.start, run.stop - 1) if run else (rows.min(), rows.max())
        first = min(bisect.bisect_right(self.first_rows, low), len(self.first_rows) - 1) - 1
        if high < self.first_rows[first + 1]:
            offset = self.first_rows[first]
            yield first, slice(run.start - offset, run.stop - offset) if run else rows - offset
            return
        blocks = np.searchsorted(self.first_rows, rows, side="right") - 1
        for start, stop in pairwise([0, *(np.flatnonzero(np.diff(blocks)) + 1).tolist(), len(rows)]):
            within = rows[start:stop] - self.first_rows[blocks[start]]
            yield int(blocks[start]), as_slice(within) or within


class Block:
    def __init__(self, table: Any) -> None:
        self._table = table
        self._values: dict[str, Array] = {}
        self.size = int(table.get_total_buffer_size())

    def arrow(self, key: str) -> Any:
        return self._table.column(key)

    def values(self, field: Field) -> Array:
        if field.key not in self._values:
            self._values[field.key] = from_arrow(_joined(self.arrow(field.key)), field)
        return self._values[field.key]


def _joined(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


class Rows:
    """Keeps the latest blocks up to a size, and for each thread the block of each large column that it is at.

    All datasets share that room, so that merging or mixing many takes no more of it than reading one.
    """

    _files = SizedCache[RowFile](_CACHED_BYTES, lambda file: file.size)
    _blocks = SizedCache[Block](_CACHED_BYTES, lambda block: block.size)
    _of_thread = threading.local()

    def __init__(self, folder: Location, files: Mapping[str, FileInfo], features: Mapping[str, Any]) -> None:
        self.large: Collection[str] = ()
        """The columns that are read on their own. All the others are read together."""
        self.optional: Mapping[str, Any] = {}
        """The Arrow types of the columns that are null in a file that lacks them."""
        self._folder, self._files_there, self._features = folder, files, features

    def file(self, name: str) -> RowFile:
        return self._files.get((self, name), lambda: self._open(name))

    def _open(self, name: str) -> RowFile:
        try:
            return RowFile(self._folder, name)
        except DataError:
            recovered = name in self._files_there and recover(self._folder / name, self._schemas(), self._features)
            if not recovered:
                raise
        warn(
            f"{name} has no footer, as when a recorder is stopped or a copy is cut short. "
            f"{recovered.footer.num_rows} rows are recovered from its pages, whose columns are taken to be "
            "in the order of the other data files, or else of info.json.",
            cause="mismatch",
        )
        return RowFile(self._folder, name, recovered)

    def _schemas(self) -> Iterator[Any]:
        """What a file that has no footer may hold."""
        for name in islice(data_files(self._files_there), 2):
            with suppress(DataError):
                yield RowFile(self._folder, name).footer.schema.to_arrow_schema()
        if (declared := declared_schema(self._features)) is not None:
            yield declared

    def holders(self) -> dict[int, str]:
        """The file of each episode number, by a search of all."""
        found: dict[int, str] = {}
        for name in reversed(data_files(self._files_there)):
            with suppress(DataError):
                found.update(dict.fromkeys(self.file(name).episodes, name))
        return found

    def block(self, file: RowFile, number: int, key: str) -> Block:
        if key not in file.columns and key not in self.optional:
            raise DataError("the file lacks this column, which the first file has. Fix it.", file=file.location)
        group = key if key in self.large else ""
        wanted, held = (self, file.name, number, group), vars(self._of_thread)
        if group not in held or held[group][0] != wanted:
            held.pop(group, None)
            held[group] = wanted, self._blocks.get(wanted, lambda: self._read(file, number, group))
        block: Block = held[group][1]
        return block

    def _read(self, file: RowFile, number: int, group: str) -> Block:
        columns = [group] if group else [name for name in (*file.columns, *self.optional) if name not in self.large]
        rows, stored = file.first_rows[number + 1] - file.first_rows[number], file.columns.intersection(columns)
        with parquet(file.location, file.footer) as opened:
            groups = range(*file.first_groups[number : number + 2])
            table = whole(opened.read_row_groups(groups, list(stored), use_threads=False), rows)
        for name in set(columns) - stored:
            table = table.append_column(name, pa.nulls(rows, self.optional[name]))
        return Block(table)

    def close(self) -> None:
        self._files.clear()
        self._blocks.clear()
        Rows._of_thread = threading.local()
