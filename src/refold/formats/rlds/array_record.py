"""ArrayRecord shards, read through Google's own library."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import IO, Any

from refold.errors import DataError, MetadataError, require
from refold.formats.rlds.tfrecord import RESTORE, check_record_size
from refold.storage import Location
from refold.utils.lru import SizedCache

_COPIES = SizedCache[IO[bytes]](1 << 30, lambda copy: os.fstat(copy.fileno()).st_size)


class ArrayRecordShard:
    def __init__(self, file: Location, size: int, count: int) -> None:
        self._file = file
        self._count = count
        self._copy: Callable[[], IO[bytes] | None] = lambda: None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecordShard, (self._file, 0, self._count)

    def read(self, index: int) -> memoryview:
        library = require("array_record.python.array_record_module", "array-record")
        file = self._file.cached_copy()
        copy = _COPIES.get(self, self._download) if file.is_remote else None
        path = f"/dev/fd/{copy.fileno()}" if copy else str(file)
        try:
            reader = library.ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
            try:
                found = reader.num_records()
                records = reader.read([index]) if found == self._count else None
            finally:
                reader.close()
        except (RuntimeError, ValueError) as error:
            message = f"the shard is truncated or damaged ({error}). {RESTORE}"
            raise DataError(message, cause="checksum" if "hash mismatch" in str(error) else None) from None
        if records is None:
            raise MetadataError(
                f"the shard holds {found} episodes, but dataset_info.json gives it {self._count}. "
                "Fix its `shardLengths`, or restore the shard.",
                cause="mismatch",
            )
        check_record_size(len(records[0]))
        return memoryview(records[0])

    def _download(self) -> IO[bytes]:
        """The library reads only what has a path. The copy goes when nothing refers to it any more."""
        with self._lock:
            if (copy := self._copy()) is None:
                copy = tempfile.TemporaryFile(prefix="refold-")  # noqa: SIM115
                with self._file.open() as stream:
                    shutil.copyfileobj(stream, copy, 32 << 20)
                copy.flush()
                self._copy = weakref.ref(copy)
            return copy

    def index_files(self) -> None:
        """The file has an index of its own."""

    def payload_offset(self, index: int) -> int | None:
        return None  # Its records are compressed, so they cannot be read in parts.
