"""Write a table. Each task leaves its rows in the work folder, and `finish` joins them into one file."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, ClassVar, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from refold.data.column import Reading
from refold.data.episode import Episode
from refold.data.field import Field, element_names
from refold.data.values import Frames
from refold.engines.tasks import Task
from refold.errors import DataError, UsageError, located
from refold.formats.base import Finished, Output, ParallelMap, Sink, Writer, Written
from refold.formats.provenance import WORK_FOLDER
from refold.formats.table.arrow import NATIVE, as_type, plain_type, source_type, to_arrow, to_columns
from refold.formats.table.formulas import escape
from refold.formats.table.reader import StoredColumn, can_flatten

_BATCH_BYTES = 16 << 20
_BATCH_ARRAYS = 1 << 15


class _Slot(NamedTuple):
    """Where a field goes."""

    field: Field
    names: list[str]
    type: pa.DataType


class TableWriter(Writer):
    TAKES_ROWS = True
    suffix: ClassVar[str]

    def __init__(self, output: Output) -> None:
        super().__init__(output)
        self.manifest = f"data.{self.suffix}"
        self.patterns = [self.manifest]
        slots = {key: self._slot(field) for key, field in output.schema.items()}
        self.slots = [slot for slot in slots.values() if slot]
        self.losses = [f"{key}: {output.schema[key].describe()}" for key, slot in slots.items() if slot is None]
        if not self.slots:
            raise UsageError("a table can hold none of these fields. Choose another format with --to.")
        # What tells the frames of an episode from those of the next.
        wanted = {"split": len(output.source.splits) > 1, "episode_index": True, "frame_index": True}
        is_table = output.source.reader.has_rows
        self.numbering = [name for name in wanted if wanted[name] and not is_table and name not in output.schema]
        columns = [(name, pa.string() if name == "split" else pa.int64()) for name in self.numbering]
        self.columns = pa.schema(columns + [(name, slot.type) for slot in self.slots for name in slot.names])
        if twice := [name for name, count in Counter(self.columns.names).items() if count > 1]:
            raise UsageError(f"two fields would both fill the column {twice[0]!r}. Rename one.")

    def _slot(self, field: Field) -> _Slot | None:
        return _Slot(field, element_names(field), plain_type(field.replace(shape=()))) if can_flatten(field) else None

    @abstractmethod
    def _join(self, batches: Iterator[pa.RecordBatch], file: BinaryIO) -> None: ...

    @contextmanager
    def open(self, task: Task, parallel_map: ParallelMap, arrangement: Any) -> Iterator[Sink]:
        name = f"{WORK_FOLDER}/rows/{task.number}.arrows"
        with (self.output.folder / name).create() as file:
            yield _Part(self, name, file)

    def finish(self, written: Sequence[Written]) -> Finished:
        def batches() -> Iterator[pa.RecordBatch]:
            for name in (name for part in written for name in part.files):
                with (self.output.folder / name).open() as part:
                    yield from pa.ipc.open_stream(part)

        joined = self.output.folder / WORK_FOLDER / "rows" / "joined"
        with joined.create() as file:
            self._join(batches(), file)
        return Finished(joined, [])


class CsvWriter(TableWriter):
    suffix = "csv"

    def _slot(self, field: Field) -> _Slot | None:
        slot = super()._slot(field)
        # A table's numbers travel as text, so that those which no step has touched keep all their digits.
        if slot and self.output.source.reader.has_rows and field.dtype not in ("string", "bool"):
            return slot._replace(type=pa.string())
        return slot

    def _join(self, batches: Iterator[pa.RecordBatch], file: BinaryIO) -> None:
        """Not with Arrow's writer, which would put those numbers in quotes."""
        fields = {name: slot.field for slot in self.slots for name in slot.names}
        file.write(",".join(_quoted(pa.array(self.columns.names)).to_pylist()).encode() + b"\n")
        for batch in batches:
            cells = [_as_written(batch[name], fields.get(name)) for name in self.columns.names]
            lines = pc.binary_join_element_wise(*cells, ",", null_handling="replace")
            if len(lines):
                file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer())
                file.write(b"\n")


def _quoted(texts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise('"', pc.replace_substring(escape(texts), '"', '""'), '"', "")


def _as_written(cells: pa.Array, field: Field | None) -> pa.Array:
    if cells.type == pa.string() and (field is None or field.dtype == "string"):
        return _quoted(cells)
    if field and cells.type == pa.bool_() and (spellings := field.native.get(NATIVE, {}).get("spellings")):
        return _quoted(pc.if_else(cells, spellings.get("true", "true"), spellings.get("false", "false")))
    return as_type(cells, pa.string())


class ParquetWriter(TableWriter):
    suffix = "parquet"

    def _slot(self, field: Field) -> _Slot | None:
        if (stored := source_type(field)) is not None:
            return _Slot(field, [field.key], stored)
        if field.is_picture or field.dtype == "opaque":
            return None
        return super()._slot(field) or _Slot(field, [field.key], plain_type(field))

    def _join(self, batches: Iterator[pa.RecordBatch], file: BinaryIO) -> None:
        with pq.ParquetWriter(file, self.columns, write_page_checksum=True) as writer:
            for batch in batches:
                writer.write_batch(batch)


class _Part(Sink):
    def __init__(self, writer: TableWriter, name: str, file: BinaryIO) -> None:
        self._writer, self._name = writer, name
        self._stream = pa.ipc.new_stream(file, writer.columns)
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0

    def add(self, episode: Episode) -> None:
        writer, keys = self._writer, [slot.field.key for slot in self._writer.slots]
        tables = []
        for frames in episode.chunks(keys):
            numbers = {"split": episode.place.get("split"), "episode_index": episode.place.get("episode")}
            arrays = [
                pa.repeat(numbers[n], len(frames)) if n in numbers else pa.array(frames) for n in writer.numbering
            ]
            reading = Reading()
            for slot in writer.slots:
                with located(field=slot.field.key):
                    arrays += _arrays(slot, episode, frames, reading)
            tables.append(pa.table(arrays, schema=writer.columns))
        self._pending += tables
        self._pending_bytes += sum(table.nbytes for table in tables)
        if self._pending_bytes > _BATCH_BYTES or len(self._pending) * len(writer.columns) > _BATCH_ARRAYS:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._stream.write_table(pa.concat_tables(self._pending).combine_chunks())
        self._pending, self._pending_bytes = [], 0

    def close(self) -> Written:
        self._flush()
        self._stream.close()
        return Written([self._name])


def _arrays(slot: _Slot, episode: Episode, frames: Frames, reading: Reading) -> list[pa.Array]:
    field, column = slot.field, episode.columns[slot.field.key]
    is_flattened = slot.names != [field.key]
    try:
        if isinstance(column, StoredColumn) and column.is_stored_as(field, is_flattened):
            arrays = column.arrays(frames, as_text=slot.type == pa.string())
        else:
            values = reading.get(column, frames)
            arrays = to_columns(values, field) if is_flattened else [to_arrow(values, field)]
        return [as_type(array, slot.type) for array in arrays]
    except UnicodeError:
        raise DataError("it holds bytes that are not UTF-8 text, which a table cannot. Drop the field.") from None
    except pa.ArrowException as error:
        raise DataError(f"it cannot be stored as {slot.type} ({error}). Drop the field, or write CSV.") from None
