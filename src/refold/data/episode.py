"""One episode: columns with an element per frame, and episode-level values."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, KeysView, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refold.data.column import Column, Reading
from refold.data.schema import Schema
from refold.data.values import Array, Frames, unbox
from refold.errors import DataError, located

# Small enough for the last-level cache, large enough to hide what a call costs, in Python and in the resampler.
_CHUNK_BYTES = 16 << 20
_SMALL_BYTES = 8 << 10


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """`episode[key]` decodes a column, frames first; `episode.frame(t)` decodes one frame of every column.

    A key that starts with `episode/` gives its single value. Strings, and elements whose shapes differ, come
    as lists. An element that the source left out, such as an empty padding image, is None.
    """

    schema: Schema
    columns: Mapping[str, Column]
    length: int
    place: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Where it came from: `file`, `split`, and `episode`, its position in that split."""
    native: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What its storage format holds beyond the schema, under the format's name."""
    starts: Frames | None = None
    """If it is many episodes end to end, as in the loader: the first frame of each, and then the length."""

    def __len__(self) -> int:
        return self.length

    def __contains__(self, key: object) -> bool:
        return key in self.schema

    def __iter__(self) -> Iterator[str]:
        return iter(self.schema)

    def __repr__(self) -> str:
        return f"<Episode of {self.length} frames and {len(self.schema)} fields>"

    def _repr_html_(self) -> str:
        from refold.viewer.notebook import episode_html

        return episode_html(self)

    @property
    def is_rows(self) -> bool:
        """Its frames are a table's rows, each an episode in its own right."""
        return "rows" in self.place

    def keys(self) -> KeysView[str]:
        return self.schema.keys()

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each key with its decoded column."""
        return ((key, self[key]) for key in self)

    def __getitem__(self, key: str) -> Any:
        field = self.schema[key]
        with located(**self.place):
            if field.per_episode:
                return unbox(self.read_once(key), field)[0]
            return unbox(self.read([key], np.arange(self.length))[key], field)

    def frame(self, t: int) -> dict[str, Any]:
        """Frame `t` of every column, with the episode-level values. A negative `t` counts from the end."""
        if not -self.length <= t < self.length:
            raise IndexError(f"no frame {t} in an episode of {self.length} frames")
        with located(**self.place):
            values = self.read(self.schema, np.array([t % self.length]))
            return {key: unbox(values[key], field)[0] for key, field in self.schema.items()}

    def read(self, keys: Iterable[str], frames: Frames, reading: Reading | None = None) -> dict[str, Array]:
        """Some frames of some columns, in the forms that `refold.data.values` describes."""
        reading = reading or Reading()
        return {key: reading.get(self.columns[key], frames) for key in keys}

    def read_once(self, key: str) -> Array:
        """An episode-level value, as a column of one frame."""
        first = self.read([key], np.zeros(1, np.int64))[key]
        if not self.columns[key].is_constant:
            field = self.schema[key]
            for frames in self.chunks([key]):
                values = unbox(self.read([key], frames)[key], field)
                if not all(np.array_equal(value, unbox(first, field)[0]) for value in values):
                    raise DataError(
                        "it is stored once per episode, but would now differ from frame to frame. "
                        "Drop it, or detach it from what it follows.",
                        field=key,
                    )
        return first

    def groups(self, keys: Iterable[str]) -> list[list[str]]:
        """Keys to read together: the small ones, which go fastest in long runs, apart from the large."""
        by_weight: dict[bool, list[str]] = {}
        for key in keys:
            by_weight.setdefault(self.columns[key].frame_bytes > _SMALL_BYTES, []).append(key)
        return list(by_weight.values())

    def chunks(self, keys: Iterable[str], most_bytes: int | None = None) -> list[Frames]:
        """All frames, in runs short enough that memory does not depend on the episode's length."""
        frame_bytes = sum(self.columns[key].frame_bytes for key in keys)
        step = max(1, (most_bytes or _CHUNK_BYTES) // max(1, frame_bytes))
        return [np.arange(start, min(start + step, self.length)) for start in range(0, self.length, step)]

    def take(self, frames: Frames) -> Episode:
        """An episode of these frames only."""
        columns = {key: column.take(frames) for key, column in self.columns.items()}
        return Episode(self.schema, columns, len(frames), self.place, self.native)

    def with_columns(self, columns: Mapping[str, Column], schema: Schema | None = None) -> Episode:
        return Episode(
            self.schema if schema is None else schema, columns, self.length, self.place, self.native, self.starts
        )
