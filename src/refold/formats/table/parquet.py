"""A Parquet file, read a column of a row group at a time."""

from __future__ import annotations

import bisect
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from refold.errors import Cause, MetadataError
from refold.formats.table.reader import TableFile
from refold.storage import Location

_CACHE_BYTES = 128 << 20


class ParquetFile(TableFile):
    def __init__(self, file: Location) -> None:
        super().__init__(file)
        with self._open() as opened:
            self.schema, self._metadata = opened.schema_arrow, opened.metadata
        groups = (self._metadata.row_group(number).num_rows for number in range(self._metadata.num_row_groups))
        self._starts = list(accumulate(groups, initial=0))
        self.length = self._starts[-1]
        self._lock = threading.Lock()
        self._groups: OrderedDict[int, dict[str, pa.ChunkedArray]] = OrderedDict()
        self._cached_bytes = 0

    def __reduce__(self) -> tuple[type[ParquetFile], tuple[Location]]:
        return ParquetFile, (self.file,)

    def cells(self, name: str, start: int, stop: int, as_text: bool = False) -> pa.ChunkedArray:
        chunks = []
        while start < stop:
            group = bisect.bisect_right(self._starts, start) - 1
            piece = self._column(group, name).slice(start - self._starts[group], stop - start)
            chunks += piece.chunks
            start = self._starts[group + 1]
        return pa.chunked_array(chunks, self.schema.field(name).type)

    def _column(self, group: int, name: str) -> pa.ChunkedArray:
        with self._lock:
            columns = self._groups.setdefault(group, {})
            self._groups.move_to_end(group)
            if name not in columns:
                with self._open(self._metadata) as opened:
                    columns[name] = opened.read_row_group(group, [name], use_threads=False)[name]
                self._cached_bytes += columns[name].nbytes
            # However large the groups, each worker keeps the one that it is in.
            while self._cached_bytes > _CACHE_BYTES and len(self._groups) > (os.cpu_count() or 1):
                self._cached_bytes -= sum(column.nbytes for column in self._groups.popitem(last=False)[1].values())
            return columns[name]

    @contextmanager
    def _open(self, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
        with self.file.open() as stream:
            try:
                yield pq.ParquetFile(stream, metadata=metadata, page_checksum_verification=True)
            except (pa.ArrowException, OSError) as error:
                if getattr(error, "errno", None):  # The storage has failed, not the file.
                    raise
                reason = str(error).strip().rstrip(".")
                message = f"it is damaged, or is not Parquet ({reason}). Copy or save it again."
                cause: Cause | None = "checksum" if "checksum" in reason else None
                raise MetadataError(message, cause=cause, file=self.file) from None
