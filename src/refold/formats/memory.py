"""A dataset whose episodes are made in memory, for the demo and for tests of transforms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.dataset import Reader, Shard
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import box
from refold.storage import as_location


class MemoryReader(Reader):
    """Each episode maps a key to its elements, frames first, or to its one episode-level value."""

    format = "memory"

    def __init__(self, name: str, schema: Schema, splits: Mapping[str, Sequence[Mapping[str, Any]]]) -> None:
        self.name = name
        self.schema = schema
        self.location = self.folder = as_location(f"<{name} in memory>")
        self.shards = {split: [Shard(len(episodes), ())] for split, episodes in splits.items()}
        self.files = {}
        self._splits = splits

    def episode(self, split: str, index: int) -> Episode:
        given = self._splits[split][index]
        length = next((len(given[key]) for key, field in self.schema.items() if not field.per_episode), 0)
        columns = {key: _column(given[key], field) for key, field in self.schema.items()}
        return Episode(self.schema, columns, length, {"split": split, "episode": index})


def _column(given: Any, field: Field) -> Column:
    elements = [given] if field.per_episode else given
    if field.is_numeric and not field.is_ragged and not field.is_picture:
        values = np.asarray(elements, field.dtype).reshape(len(elements), *field.fixed_shape)
    else:
        values = box(elements)
    column = ArrayColumn(values, is_constant=field.per_episode)
    column.frame_bytes = field.nominal_bytes
    return column
