"""A link's items, as lerobot's own reader gives a dataset's, but in numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from refold.data.field import Field
from refold.data.values import Array, Frames, blank, is_boxed, resolve
from refold.errors import DataError, UsageError, suggest
from refold.formats.lerobot.layout import BOOKKEEPING, TASK
from refold.linking.chunks import Offsets, refuse_other_chunks
from refold.linking.frames import PADDING, LinkedFrames
from refold.linking.metadata import annotations_of, texts_of
from refold.recipe.history import History

_MILLIMETRES = {"mm": 1, "m": 1000}


class Items:
    """`asked` has the frames that the trainer wants of some keys, and `tasks` the texts in their order."""

    def __init__(
        self, frames: LinkedFrames, tasks: Sequence[str], asked: Mapping[str, Offsets], as_bytes: bool, depth_unit: str
    ) -> None:
        refuse_other_chunks(asked, frames.chunks, History(frames.history).per_frame_deltas())
        self._fields = {key: field for key, field in frames.schema.items() if not field.per_episode}
        for key in asked.keys() - self._fields.keys():
            raise UsageError(f"`delta_timestamps` names {key!r}, which the link lacks. {suggest(key, self._fields)}")
        self._frames, self._asked, self._as_bytes, self._depth_unit = frames, asked, as_bytes, depth_unit
        self._task_numbers = {text: number for number, text in enumerate(tasks)}
        self._numbered = {field.key: field for field in annotations_of(frames.schema)}
        # Keys that need the same frames are read together. None stands for the present one.
        self._groups: dict[tuple[int, ...] | None, list[str]] = {}
        for key in (key for key in self._fields if key not in BOOKKEEPING):
            is_own = key in frames.chunks or key not in asked
            group = self._groups.setdefault(None if is_own else tuple(asked[key]), [])
            group += [key, key + PADDING] if frames.has_mask(key) else [key]

    def read(self, items: Frames) -> dict[str, Any]:
        """Each key's values, with the items on the first axis. Texts are lists."""
        link, frames = self._frames, self._frames.frames_of(items)
        values = link.numbering(items)
        for offsets, keys in self._groups.items():
            values |= link.read(keys, frames) if offsets is None else self._chunks(keys, frames, offsets)
        values["task_index"] = self._number(values[TASK])
        values |= {key: self._number(texts_of(values[key], field)) for key, field in self._numbered.items()}
        for key, asked in self._asked.items():
            nearest, outside = link.around(frames, asked)
            values[key + PADDING] = ~values[key + PADDING] if link.has_mask(key) else outside
            if key in BOOKKEEPING:
                values[key] = self._numbering_around(key, values[key], frames, nearest)
        return {key: self._as_lerobot_has_it(own, self._fields.get(key)) for key, own in values.items()}

    def _chunks(self, keys: Sequence[str], frames: Frames, offsets: Offsets) -> dict[str, Array]:
        nearest = self._frames.around(frames, offsets)[0]
        read = self._frames.read(keys, nearest.ravel())
        return {key: own.reshape(nearest.shape + own.shape[1:]) for key, own in read.items()}

    def _numbering_around(self, key: str, present: Array, frames: Frames, nearest: Frames) -> Array:
        if key == "task_index":
            return self._number(self._frames.read([TASK], nearest.ravel())[TASK]).reshape(nearest.shape)
        steps = (nearest - frames[:, None]) * (key != "episode_index")
        if key == "timestamp":
            return np.asarray((np.rint(present[:, None] * self._frames.fps) + steps) / self._frames.fps)
        return np.asarray(present[:, None] + steps)

    def _number(self, texts: Array) -> Array:
        return np.array([self._task_numbers[text] for text in texts.flat], np.int64).reshape(texts.shape)

    def _as_lerobot_has_it(self, values: Array, field: Field | None) -> Any:
        if field is None or field.key in self._numbered:
            return values
        if not field.is_numeric:
            return values.tolist()
        is_picture = field.encoding is not None and field.is_picture and len(field.shape) == 3
        if is_boxed(values):
            if not is_picture:
                raise DataError("some frames have no value, and LeRobot needs one.", field=field.key)
            cells = [blank(field) if cell is None else resolve(cell) for cell in values.flat]  # As in a copy.
            values = np.reshape(cells, values.shape + field.fixed_shape)
        if is_picture:
            return self._picture(values, field)
        return (
            values
            if values.dtype == bool
            else values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
        )

    def _picture(self, values: Array, field: Field) -> Array:
        if field.key in self._frames.videos and values.shape[1:-3] == (1,):
            values = values[:, 0]  # lerobot drops the time axis of a single frame of video, but not of an image.
        values = np.moveaxis(values, -1, -3)
        if field.dtype == "uint8" and self._as_bytes and field.kind != "depth":
            return values
        values = values.astype(np.float32)
        if field.dtype == "uint8":
            values /= 255
        if field.kind == "depth" and field.unit in _MILLIMETRES and field.unit != self._depth_unit:
            values = values * _MILLIMETRES[field.unit] / _MILLIMETRES[self._depth_unit]
        return values
