"""The frames and times at which an episode's subtasks start and end, as SARM keeps them among its values.

They are known by name, so they also follow in a format that the dataset has been converted to.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.episode import Episode
from refold.data.field import Field
from refold.data.schema import Schema
from refold.data.values import Array, Frames, box, dense, resolve
from refold.errors import DataError, located
from refold.formats.following import source_frames

_KEY = re.compile(r"episode/\w*subtask_(start|end)_(frames|times)")


class SubtaskRanges:
    def __init__(self, before: Schema, after: Schema, inputs: Mapping[str, Collection[str]]) -> None:
        """`inputs` has the source's keys for each output key that a step has made or moved."""
        self._rates = (before.fps or 0, after.fps or 0)
        self.keys = {
            key: (match[1], match[2])
            for key, field in after.items()
            if field.per_episode and (field.is_numeric or field.encoding == "json")
            for name in (key, *sorted(inputs.get(key, ())))
            if (match := _KEY.fullmatch(name)) and (match[2] == "frames" or all(self._rates))
        }
        self.times = [key for key, (_, unit) in self.keys.items() if unit == "times"]

    def with_fractions(self, schema: Schema) -> Schema:
        """SARM's times are whole seconds, which they no longer are after a cut."""
        times = (schema[key] for key in self.times if key in schema)
        return schema.with_fields(field.replace(dtype="float64") for field in times if "int" in field.dtype)

    def follow(self, episode: Episode) -> Episode:
        source = source_frames(episode)
        kept = source.numbers()
        if not len(kept):
            return episode
        is_whole = len(kept) == len(source.episode) == kept[-1] + 1 and self._rates[0] == self._rates[1]
        columns = dict(episode.columns)
        for key in self.keys.keys() & episode.keys():
            with located(field=key):
                if not source.is_in_order:
                    raise DataError("a step has reordered the frames, so a subtask is no longer one range. Drop it.")
                if (edges := numbers_of(episode, key)) is not None:
                    moved = edges if is_whole else self._moved(edges, kept, *self.keys[key])
                    columns[key] = _column(moved, episode.schema[key])
        return episode.with_columns(columns)

    def _moved(self, edges: Array, kept: Frames, end: str, unit: str) -> Array:
        """Both ends belong to a range of frames. One that has none left ends just before it starts."""
        if unit == "frames":
            moved = np.searchsorted(kept, edges) if end == "start" else np.searchsorted(kept, edges, "right") - 1
            return np.asarray(moved, edges.dtype)
        before, after = self._rates
        old = np.append(kept, kept[-1] + before / after) / before
        return np.asarray(np.interp(edges, old, np.arange(len(old)) / after).round(9))


def value_of(episode: Episode, key: str) -> Any:
    """An episode's value, which is JSON text where the episodes' lists have no shape in common."""
    value = resolve(episode.read_once(key)[0])
    return json.loads(value) if isinstance(value, str) and episode.schema[key].encoding == "json" else value


def numbers_of(episode: Episode, key: str) -> Array | None:
    try:
        value = value_of(episode, key)
        if value is None or np.asarray(value).dtype.kind in "iuf":
            return None if value is None else np.asarray(value)
    except ValueError:
        pass
    raise DataError("it is not a list of numbers, so it cannot follow the frames. Fix it or drop it.", field=key)


def _column(values: Array, field: Field) -> Column:
    if not field.is_numeric:
        return ArrayColumn(box([json.dumps(values.tolist())]), is_constant=True)
    boxed = box([(values.round() if "int" in field.dtype else values).astype(field.dtype)])
    stacked = None if field.is_ragged else dense(boxed, field)
    return ArrayColumn(boxed if stacked is None else stacked, is_constant=True)
