"""A table's file as a dataset."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from refold.data.column import Column, Reading, as_slice
from refold.data.dataset import Reader, Shard
from refold.data.episode import Episode
from refold.data.field import Field, element_names
from refold.data.history import Rewrite
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, is_boxed
from refold.errors import DataError, MetadataError
from refold.formats.provenance import Provenance
from refold.formats.table.arrow import NATIVE, field_of, to_values
from refold.storage import Location

SPLIT = "train"
MAX_COLUMNS = 16_384
"""A spreadsheet's limit on columns. No array is flattened into more."""


class TableFile(ABC):
    schema: pa.Schema
    length: int
    notes: Mapping[str, Mapping[str, Any]] = {}
    """By column: how the file spelt things, so that they can be written the same way."""

    def __init__(self, file: Location) -> None:
        self.file = file
        record = Provenance.read(file.parent) if file.name.startswith("data.") else None
        record = record if record and record.manifest == file.name else None
        self.recorded = Schema.from_dict(record.output) if record else None
        """What we wrote into it, if we did."""
        sources = [Rewrite.from_dict(entry).source.get("schema", {}) for entry in (record.history if record else ())]
        fields = (pair for schema in sources for pair in schema.get("fields", {}).items())
        self.were_integers = {key for key, field in fields if "int" in field.get("dtype", "")}
        """Their missing cells stay None though a step has made them floats, since no inverse can take NaN back."""

    @abstractmethod
    def cells(self, name: str, start: int, stop: int, as_text: bool = False) -> pa.ChunkedArray:
        """With `as_text`, numbers that the file holds as text come as text, with all their digits."""


def can_flatten(field: Field) -> bool:
    """Whether each value of an element can have a column of its own."""
    is_fixed = not (field.is_ragged or field.is_picture or field.dtype == "opaque")
    return is_fixed and 0 < math.prod(field.fixed_shape) <= MAX_COLUMNS


class TableReader(Reader):
    has_rows = True

    def __init__(self, format: str, location: Location, table: TableFile) -> None:
        self.format, self.location, self.folder, self._table = format, location, table.file.parent, table
        self.name = location.resolve().name if location.is_folder() else location.name.rpartition(".")[0]
        self.files = {table.file.name: info} if (info := table.file.info()) else {}
        self.shards = {SPLIT: [Shard(table.length, (table.file.name,))] if table.length else []}
        if twice := [name for name, count in Counter(table.schema.names).items() if count > 1]:
            raise MetadataError(f"more than one column is called {twice[0]!r}. Rename all but one.")
        fields = {column.name: field_of(column.name, column.type) for column in table.schema}
        fields.update((name, fields[name].replace(native={NATIVE: note})) for name, note in table.notes.items())
        self._column_names = {key: [key] for key in fields}
        for whole in (table.recorded or {}).values():
            names = element_names(whole) if whole.shape and can_flatten(whole) else []
            if names and all(name in fields for name in names):
                joined = Field(whole.key, fields[names[0]].kind, fields[names[0]].dtype, whole.shape)
                fields.update(dict.fromkeys(names, joined))
                self._column_names[whole.key] = names
        self.schema = Schema(fields.values())

    def episode(self, split: str, index: int) -> Episode:
        if not 0 <= index < self._table.length:
            raise IndexError(f"no row {index} in a table of {self._table.length}")
        row = self.rows(split, index, index + 1)
        return Episode(self.schema, row.columns, 1, {**row.place, "split": split, "episode": index})

    def rows(self, split: str, start: int, stop: int) -> Episode:
        columns = {
            key: StoredColumn(self._table, field, self._column_names[key], start, stop)
            for key, field in self.schema.items()
        }
        return Episode(self.schema, columns, stop - start, {"file": self._table.file})


class StoredColumn(Column):
    """A field's cells as the file has them, in one of its columns or flattened into several."""

    def __init__(
        self, table: TableFile, field: Field, names: Sequence[str], start: int, stop: int, kept: Frames | None = None
    ) -> None:
        self.field = field
        self.is_flattened = names != [field.key]
        self.frame_bytes = 8 * len(names) if field.is_numeric and self.is_flattened else field.nominal_bytes
        self._table, self._names, self._start, self._stop, self._kept = table, names, start, stop, kept

    def take(self, frames: Frames) -> Column:
        kept = frames if self._kept is None else self._kept[frames]
        return StoredColumn(self._table, self.field, self._names, self._start, self._stop, kept)

    def is_stored_as(self, field: Field, is_flattened: bool) -> bool:
        return (self.field.dtype, self.field.shape, self.is_flattened) == (field.dtype, field.shape, is_flattened)

    def arrays(self, frames: Frames, as_text: bool = False) -> list[pa.ChunkedArray]:
        frames = frames if self._kept is None else self._kept[frames]
        if (run := as_slice(frames)) is not None:
            start, stop = self._start + run.start, self._start + run.stop
            return [self._table.cells(name, start, stop, as_text) for name in self._names]
        return [self._table.cells(name, self._start, self._stop, as_text).take(frames) for name in self._names]

    def read(self, frames: Frames, reading: Reading) -> Array:
        if not self.is_flattened:
            return to_values(self.arrays(frames)[0], self.field, as_nan=self.field.key not in self._table.were_integers)
        single, shape = self.field.replace(shape=()), self.field.fixed_shape
        rows = np.stack([to_values(array, single) for array in self.arrays(frames)], axis=1)
        if not is_boxed(rows):
            return rows.reshape(len(frames), *shape)
        if not self.field.is_numeric:
            return box(row.reshape(shape).tolist() for row in rows)
        absent = np.equal(rows, np.array(None))
        if (gaps := absent & ~absent.all(axis=1, keepdims=True)).any():
            name = self._names[gaps.any(axis=0).argmax()]
            raise DataError(f"the cell in {name!r} is empty, and those beside it are not. Fill it.", field=single.key)
        return box(None if row[0] is None else row.astype(single.dtype).reshape(shape) for row in rows)
