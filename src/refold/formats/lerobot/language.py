"""Keep lerobot's language annotations true. A frame has a list of them in each of two columns.

A persistent one has a time, and holds from then until the next of its style. An event holds for its own frame.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from refold.data.field import Field
from refold.data.values import Array, Frames
from refold.formats.lerobot.columns import RowColumn
from refold.formats.lerobot.grounding import OutOfView, UnknownCoordinates, has_coordinates, moved_text
from refold.formats.lerobot.language_types import Cells
from refold.media.warp import Warp

Row = dict[str, Any]
_EDITED = ("timestamp", "camera", "content")
_POSITION = "position among all rows"


class CameraChange(NamedTuple):
    key: str | None
    """None if the output does not have it."""
    warp: Warp | None = None
    is_known: bool = True
    """No step has changed its pixels in any other way."""
    is_lost: bool = False
    """Such a step has changed its size too."""


class Changes(NamedTuple):
    """What has happened to one episode."""

    kept: Frames
    stride: int
    """How many of the source's frames one of the output's stands for."""
    old_times: Array
    """Of every frame of the source. Times are float32, as lerobot compares them."""
    new_times: Array
    cameras: Mapping[str, CameraChange]
    """Those that have changed, by the source's keys."""
    has_new_task: bool

    @property
    def keeps_frames(self) -> bool:
        return np.array_equal(self.kept, np.arange(len(self.old_times)))

    @property
    def is_none(self) -> bool:
        keeps_times = np.array_equal(self.old_times, self.new_times)
        return self.keeps_frames and keeps_times and not self.cameras and not self.has_new_task


class LanguageColumn(Cells):
    """The annotations of an output episode, with what the user should hear about them."""

    def __init__(self, field: Field, stored: RowColumn, changes: Changes) -> None:
        self.field, self._changes = field, changes
        self.notes: dict[str, None] = {}
        self.losses: dict[str, None] = {}
        super().__init__(field, self._followed(pa.concat_arrays(stored.arrow(np.arange(len(changes.old_times))))))

    def _followed(self, cells: Any) -> Any:
        kept, kind = self._changes.kept, getattr(cells.type, "value_type", pa.null())
        if not pa.types.is_struct(kind):  # No frame has any.
            return cells.take(kept)
        if kind.get_field_index("timestamp") < 0:
            return _with_rows(cells, self._events(_rows_of(cells)))
        if cells[1:].equals(cells[:-1]):  # As lerobot writes them.
            return _with_rows(cells[:1], [self._persistent(_rows_of(cells[:1])[0])]).take(np.zeros_like(kept))
        cells = cells.take(kept)
        return _with_rows(cells, [self._persistent(rows) for rows in _rows_of(cells)])

    def _note(self, text: str) -> None:
        self.notes[f"{self.field.key!r}: {text}"] = None

    def _lose(self, text: str) -> None:
        self.losses[f"{self.field.key!r}: {text}"] = None

    def _persistent(self, rows: Sequence[Row]) -> list[Row]:
        changes = self._changes
        rephrased = [row for row in rows if row.get("style") == "task_aug"]
        if rephrased and changes.has_new_task:
            self._note("the rephrasings of the old task (`task_aug`) are left out, since the task has changed.")
            rows = [row for row in rows if row.get("style") != "task_aug"]
        rows = self._on_cameras(rows)
        if changes.keeps_frames and np.array_equal(changes.old_times, changes.new_times):
            return rows
        if rows and (np.diff(changes.kept) < 0).any():
            self._lose("its times cannot follow frames that a step has reordered")
            return []
        return self._retimed(rows)

    def _retimed(self, rows: Sequence[Row]) -> list[Row]:
        """Each starts at the first frame for which it held. One that held for none of the kept frames goes."""
        new_times = self._changes.new_times
        kept_times = np.maximum.accumulate(self._changes.old_times[self._changes.kept])
        times = np.array([row.get("timestamp") or 0 for row in rows], np.float32)
        starts = np.searchsorted(kept_times, times).tolist()
        rivals: dict[tuple[Any, int], dict[tuple[Any, Any], float]] = {}
        for row, time, start in zip(rows, times, starts, strict=True):
            latest = rivals.setdefault((row.get("style"), start), {})
            speaker = (row.get("role"), row.get("camera"))
            latest[speaker] = max(time, latest.get(speaker, time))
        retimed = []
        for row, time, start in zip(rows, times, starts, strict=True):
            latest = rivals[row.get("style"), start]
            if row.get("style") == "task_aug":  # lerobot uses it whatever its time.
                retimed.append({**row, "timestamp": float(new_times[min(start, len(new_times) - 1)])})
            elif start < len(new_times) and time == latest[row.get("role"), row.get("camera")]:
                # Two of a style at one time are an error to lerobot, so the earlier stays a millisecond earlier.
                later = len({other for other in latest.values() if other > time})
                retimed.append({**row, "timestamp": float(new_times[start]) - later * 1e-3})
        return retimed

    def _events(self, by_frame: Sequence[list[Row]]) -> list[list[Row]]:
        kept, stride = self._changes.kept, self._changes.stride
        cells = [self._on_cameras(by_frame[frame]) for frame in kept.tolist()]
        if (np.diff(kept) < 0).any():
            return cells
        for again in np.flatnonzero(np.diff(kept) == 0) + 1:  # What was said once is not said twice.
            cells[again] = [row for row in cells[again] if row.get("camera")]
        for frame in np.setdiff1d(np.arange(kept[0], min(kept[-1] + stride, len(by_frame))), kept).tolist():
            spoken = [row for row in by_frame[frame] if not row.get("camera")]
            if len(spoken) < len(by_frame[frame]):
                self._note("the annotations of skipped frames' pictures are left out with them.")
            if not spoken:
                continue
            following = int(np.searchsorted(kept, frame))
            if following == len(kept) or _kinds(spoken) & _kinds(cells[following]):
                self._note("some events of skipped frames are left out, since no next frame is free to take them.")
            else:
                self._note("the events of skipped frames move to the next frame that is kept.")
                cells[following] = [*cells[following], *spoken]
        return cells

    def _on_cameras(self, rows: Sequence[Row]) -> list[Row]:
        """A question and its answer have one style and one camera, and stay or go together."""
        moved = [self._on_camera(row) for row in rows]
        topics = [(row.get("style"), row.get("camera")) for row in rows]
        gone = {topic for topic, row in zip(topics, moved, strict=True) if row is None}
        return [row for topic, row in zip(topics, moved, strict=True) if row and topic not in gone]

    def _on_camera(self, row: Row) -> Row | None:
        camera = row.get("camera") or ""
        if (change := self._changes.cameras.get(camera)) is None:
            return row
        text, warp = row.get("content"), change.warp
        if change.key is None:
            self._note(f"the annotations of {camera!r} are left out with that camera.")
            return None
        if not change.is_known and has_coordinates(text or ""):
            if change.is_lost:
                self._lose(f"the positions on {camera!r}, which a step resizes without telling how")
                return None
            self._note(f"the positions on {camera!r} stay, so check that the step that edits it moves no pixels.")
        if warp is None or not text:
            return {**row, "camera": change.key}
        try:
            moved = moved_text(text, warp)
        except OutOfView:
            self._note(f"the annotations that point at what is no longer in view of {camera!r} are left out.")
            return None
        except UnknownCoordinates:
            self._lose(f"the positions on {camera!r} that are not lerobot's boxes or points, and so cannot be moved")
            return None
        if not _shows_the_same(warp):
            self._note(f"{camera!r} is cut, mirrored or turned. Positions follow, but words and counts stay the same.")
        return {**row, "camera": change.key, "content": moved}


def _shows_the_same(warp: Warp) -> bool:
    height, width = warp.before
    corners = warp.points(np.array([[0, 0], [width, height]])).round(3)
    is_whole = (corners >= 0).all() and (corners <= warp.after[::-1]).all()
    return bool(warp.a > 0 and warp.e > 0 and warp.b == warp.d == 0 and is_whole)


def _kinds(rows: Sequence[Row]) -> set[tuple[Any, ...]]:
    """lerobot takes one event of a kind from a frame."""
    return {(row.get("style"), row.get("role"), row.get("camera")) for row in rows}


def _rows_of(cells: Any) -> list[list[Row]]:
    rows = [{**(row or {}), _POSITION: n} for n, row in enumerate(cells.flatten().to_pylist())]
    bounds = accumulate((length or 0 for length in cells.value_lengths().to_pylist()), initial=0)
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def _with_rows(cells: Any, by_frame: Sequence[Sequence[Row]]) -> Any:
    """In the type of `cells`, from which all else is taken, since Arrow cannot build JSON from Python's values."""
    rows, fields = [row for own in by_frame for row in own], list(cells.type.value_type)
    taken = cells.flatten().take(pa.array([row[_POSITION] for row in rows], pa.int64()))
    children = [
        pa.array([row.get(field.name) for row in rows], field.type) if field.name in _EDITED else child
        for field, child in zip(fields, taken.flatten(), strict=True)
    ]
    offsets = list(accumulate(map(len, by_frame), initial=0))
    lists = pa.LargeListArray if pa.types.is_large_list(cells.type) else pa.ListArray
    return lists.from_arrays(offsets, pa.StructArray.from_arrays(children, fields=fields), type=cells.type)
