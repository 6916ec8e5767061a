"""The numbers by which lerobot finds rows and tasks. refold does without them, but says where they are wrong."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from refold.data.episode import Episode
from refold.errors import Cause, DataError, listing
from refold.formats.lerobot import layout
from refold.formats.lerobot.arrow import parquet
from refold.formats.lerobot.features import notes_of
from refold.formats.lerobot.metadata import EpisodeEntry
from refold.formats.lerobot.tasks import TaskColumn, Tasks, listed_texts
from refold.storage import Location

_MISLEADS = "which misleads lerobot"


def faults_of_tables(folder: Location, entries: Sequence[EpisodeEntry]) -> Iterator[tuple[str, Cause | None]]:
    """For v3.0."""
    starts = accumulate((entry.length for entry in entries), initial=0)
    if wrong := [
        e.number for e, start in zip(entries, starts, strict=False) if e.line.get("dataset_from_index", start) != start
    ]:
        fault = f"`dataset_from_index` of episode {listing(wrong, 3)} is not the number of rows before it"
        yield f"{fault}, {_MISLEADS}", "mismatch"
    with suppress(DataError):  # That it cannot be read has been said.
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


def faults_of_tasks(episode: Episode, entry: EpisodeEntry, tasks: Tasks) -> Iterator[str]:
    """The list of episodes repeats the rows' tasks. What it alone states would be lost in most outputs."""
    column, listed = episode.columns.get(layout.TASK), listed_texts(entry.line.get("tasks"))
    if not (isinstance(column, TaskColumn) and listed and len(episode)):
        return
    texts = column.texts()
    if adopted := [text for number, text in texts.items() if text != tasks.texts.get(number)]:
        yield f"takes the task {listing(map(repr, adopted), 3)} from the list of episodes, since {tasks.file} lacks it"
    spare = [text for text in listed if text not in texts.values()]
    # GR00T lists the texts of its annotation columns too.
    if spare and not any(notes_of(field).get("is_annotation") for field in episode.schema.values()):
        stated, used = (listing(map(repr, own), 3) for own in (spare, texts.values()))
        yield (
            f"lists the task {stated}, but its rows have {used}. "
            "The rows are followed, and only a LeRobot copy of the whole episode keeps what it lists"
        )


def faults_of_rate(timestamps: Any, fps: float) -> Iterator[str]:
    """`timestamps` are the dataset's first few, from Arrow."""
    times = [time for time in timestamps.to_pylist() if isinstance(time, float)] if timestamps else []
    steps = [step for step in np.diff(times) if step > 0]
    if len(steps) > 1 and not 0.8 < (step := float(np.median(steps))) * fps < 1.25:
        yield f"info.json has `fps` {fps:g}, but the first rows are {step:.4g} seconds apart. Check which is right"
