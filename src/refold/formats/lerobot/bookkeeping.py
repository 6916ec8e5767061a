"""The numbers by which lerobot finds rows and tasks. refold does without them, but says where they are wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import numpy as np

from refold.data.episode import Episode
from refold.errors import Cause, DataError, listing
from refold.formats.lerobot import layout
from refold.formats.lerobot.arrow import parquet
from refold.formats.lerobot.locating import data_files
from refold.formats.lerobot.metadata import EpisodeEntry
from refold.storage import FileInfo, Location

_MISLEADS = "which misleads lerobot"


def faults_of_tables(
    folder: Location, files: Mapping[str, FileInfo], entries: Sequence[EpisodeEntry]
) -> Iterator[tuple[str, Cause | None]]:
    """For v3.0."""
    if leftovers := sorted(set(data_files(files)) - {entry.data for entry in entries}):
        yield f"{listing(leftovers, 3)} belongs to no episode, {_MISLEADS}", "mismatch"
    starts = accumulate((entry.length for entry in entries), initial=0)
    if wrong := [
        e.number for e, start in zip(entries, starts, strict=False) if e.line.get("dataset_from_index", start) != start
    ]:
        fault = f"`dataset_from_index` of episode {listing(wrong, 3)} is not the number of rows before it"
        yield f"{fault}, {_MISLEADS}", "mismatch"
    if layout.TASKS_TABLE in files:
        with parquet(folder / layout.TASKS_TABLE) as file:
            indexed = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        if not any(isinstance(column, str) for column in indexed):
            yield f"{layout.TASKS_TABLE} has no pandas index, so lerobot reads each task as its number", None


def faults_of_rows(episode: Episode, entry: EpisodeEntry) -> Iterator[str]:
    """Rows that are out of order are an error, since row k is paired with frame k."""
    keys = [
        key for key in ("frame_index", "index", "episode_index") if key in episode and not episode.schema[key].shape
    ]
    frames = np.arange(len(episode))
    for key, values in episode.read(keys, frames).items() if len(episode) else ():
        if values.dtype.kind not in "iu":
            continue
        if key == "frame_index" and (backwards := np.flatnonzero(values[1:] < values[:-1])).size:
            raise DataError(
                "its rows are out of order, so they would be paired with other frames. Sort the file by `frame_index`.",
                frame=int(backwards[0]),
            )
        first = entry.line.get("dataset_from_index") or int(values[0])
        expected = {"frame_index": frames, "index": frames + first, "episode_index": entry.number}[key]
        if (values != expected).any():
            yield f"has a wrong `{key}` from row {int(np.argmax(values != expected))} on, {_MISLEADS}"
