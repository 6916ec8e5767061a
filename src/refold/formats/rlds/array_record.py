"""ArrayRecord shards, read through Google's own library."""

from __future__ import annotations

from refold.data.errors import DataError, MetadataError, require
from refold.data.storage import Location
from refold.formats.rlds.tfrecord import RESTORE, check_record_size


class ArrayRecordShard:
    def __init__(self, file: Location, size: int, count: int) -> None:
        self._file = file
        self._count = count

    def read(self, index: int) -> memoryview:
        library = require("array_record.python.array_record_module", "array-record")
        try:
            reader = library.ArrayRecordReader(str(self._file), "readahead_buffer_size:0,max_parallelism:0")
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
                "Mend its `shardLengths`, or restore the shard.",
                cause="mismatch",
            )
        check_record_size(len(records[0]))
        return memoryview(records[0])

    def payload_offset(self, index: int) -> int | None:
        return None  # Its records are compressed, so they cannot be read in parts.
