"""`refold.trace.json`: the part of the trace that a stored output does not show, for `refold invert`.

It is written only where a step's inverse needs something that differs by episode and that the step destroyed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column
from refold.data.episode import Episode
from refold.data.field import SCRATCH_PREFIX
from refold.data.values import box
from refold.engines.tasks import Task
from refold.errors import MetadataError
from refold.formats.provenance import TRACE_FILE
from refold.recipe.plan import Plan
from refold.storage import Location
from refold.utils import limits

_VERSION = 1


def record_trace(episode: Episode, plan: Plan) -> dict[str, list[Any]]:
    """One row for each frame, or a single one where all are the same."""
    recorded = {}
    for key in plan.stored_trace_keys:
        chunks = (episode.read([key], frames)[key] for frames in episode.chunks([key]))
        rows = [np.asarray(row).tolist() for chunk in chunks for row in chunk]
        recorded[key.removeprefix(SCRATCH_PREFIX)] = rows[:1] if rows[1:] == rows[:-1] else rows
    return recorded


def save_traces(folder: Location, tasks: Sequence[Task], traces: Sequence[Sequence[Any]]) -> list[str]:
    """Takes the traces of each task, and holds one task's at a time. Returns the files that it wrote."""
    with (folder / TRACE_FILE).create() as file:
        file.write(b'{"version":%d,"splits":{' % _VERSION)
        for position, split in enumerate(dict.fromkeys(task.span.split for task in tasks)):
            file.write(b"," * bool(position) + _compact(split) + b":[")
            episodes = (episode for task in tasks if task.span.split == split for episode in traces[task.number])
            file.writelines(b"," * bool(number) + _compact(episode) for number, episode in enumerate(episodes))
            file.write(b"]")
        file.write(b"}}")
    return [TRACE_FILE]


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


class StoredTraces:
    def __init__(self, folder: Location, splits: Mapping[str, int]) -> None:
        file = folder / TRACE_FILE
        data = file.read_json(limits.RECORD_BYTES)
        if not isinstance(data, dict) or data.get("version") != _VERSION:
            raise MetadataError("it is damaged, or needs a newer refold.", file=file)
        self._splits = data["splits"]
        if {split: len(episodes) for split, episodes in self._splits.items() if episodes} != splits:
            raise MetadataError("it describes other episodes than the dataset now holds.", file=file)

    def column(self, key: str, episode: Episode) -> Column:
        rows = self._splits[episode.place["split"]][episode.place["episode"]][key.removeprefix(SCRATCH_PREFIX)]
        return ArrayColumn(box(None if row is None else np.array(row) for row in rows), is_constant=len(rows) == 1)
