"""One Arrow type for a language column. lerobot infers it file by file, so what a file lacks has the type null."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from refold.data.column import Column, Reading
from refold.data.dataset import Reader
from refold.data.field import Field
from refold.data.values import Array, Frames
from refold.errors import DataError
from refold.formats.lerobot.arrow import from_arrow, parquet
from refold.formats.lerobot.columns import RowColumn


class Cells(RowColumn):
    """Rows that are in memory, to be written as if they had been stored so."""

    def __init__(self, field: Field, cells: Any) -> None:
        self.field, self.rows, self._cells = field, np.arange(len(cells)), cells

    def arrow(self, frames: Frames) -> list[Any]:
        return [self._cells.take(self.rows[frames])]

    def read(self, frames: Frames, reading: Reading) -> Array:
        return from_arrow(self._cells.take(self.rows[frames]), self.field)


def data_schemas(reader: Reader) -> list[Any]:
    def read(name: str) -> Any:
        with suppress(DataError), parquet(reader.locate(name)) as file:  # Whoever reads its episodes will be told.
            return file.schema_arrow

    names = sorted({name for shards in reader.shards.values() for shard in shards for name in shard.files})
    found = reader.folder.each(read, [name for name in names if name.endswith(".parquet")])
    return [schema for schema in found if schema is not None]


def common_type(kinds: Sequence[Any]) -> Any:
    """None where the files differ by more than what they lack, as when only some store tool calls as JSON."""
    with suppress(pa.ArrowException):
        schemas = [pa.schema({"rows": kind}) for kind in dict.fromkeys(kinds)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    return None


def as_type(column: Column | None, field: Field, length: int, kind: Any) -> RowColumn:
    """A column that is absent has an empty list for each frame."""
    if not isinstance(column, RowColumn):
        kind = kind if kind is not None and pa.types.is_list(kind) else pa.list_(pa.null())
        return Cells(field, pa.ListArray.from_arrays([0] * (length + 1), pa.nulls(0, kind.value_type), type=kind))
    chunks = column.arrow(np.arange(length))
    if kind is None or all(chunk.type == kind for chunk in chunks):
        return column
    try:
        return Cells(field, pa.concat_arrays([chunk.cast(kind) for chunk in chunks]))
    except pa.ArrowException:  # Older releases of Arrow cannot cast to a struct with more fields.
        return Cells(field, pa.array([cell for chunk in chunks for cell in chunk.to_pylist()], kind))
