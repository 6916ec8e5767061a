"""A replay buffer: `data/KEY` holds all episodes end to end, and `meta/episode_ends` says where each stops."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from refold.data.dataset import Shard
from refold.data.episode import Episode
from refold.data.field import EPISODE_PREFIX, Field
from refold.data.kinds import attach_cameras, attach_rows
from refold.data.parts import VectorPart
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.errors import DataError, MetadataError, UsageError, listing, located, warn
from refold.formats.recorded.arrays import Row, StoredArray, StoredRows, Value, can_read, field_of
from refold.formats.recorded.base import RecordingOptions, RecordingReader
from refold.formats.zarr.arrays import ZarrArray
from refold.formats.zarr.store import Store, buffers_at
from refold.storage import Location
from refold.transforms.options import parse_options
from refold.utils import limits

_ENDS = "meta/episode_ends"
_UMI_STATE = re.compile(r"robot\d+_(eef_pos|eef_rot_axis_angle|gripper_width)")
_UMI_FPS, _PUSH_T_FPS = 60_000 / 1001, 10
_PUSH_T_KEYS = {"action", "img", "keypoint", "n_contacts", "state"}


class ZarrOptions(RecordingOptions):
    missing_chunks: Literal["error", "fill"] = "error"


class ZarrReader(RecordingReader):
    format = "zarr"

    def __init__(self, location: Location, options: Mapping[str, Any]) -> None:
        super().__init__(location, options)
        self._options = parse_options(ZarrOptions, options)
        self._buffer, *others = buffers_at(location)
        if others:
            raise UsageError(
                f"it holds {listing(own.name for own in (self._buffer, *others))}. Point to one.", file=location
            )
        store, below = Store(self._buffer), self._buffer.below(self.folder)
        prefix = "" if below in (None, ".") else f"{below}/"
        if self._buffer.is_folder():
            self.files = {**self.files, **{prefix + name: info for name, info in store.files.items()}}
        self.use_files([prefix + name for name in store.files] if self._buffer.is_folder() else [self._buffer.name])
        with located(file=self._buffer):
            arrays = dict(self._contents(store))
            self._starts = _starts_in(arrays.pop(_ENDS, None), arrays)
            self._describe(arrays)
        self.shards = {"train": [Shard(len(self._starts) - 1, tuple(self.files))]}

    def _contents(self, store: Store) -> Iterator[tuple[str, StoredArray]]:
        """Arrays by their paths, and attributes by their keys."""
        for name in sorted(store.files):
            path, _, file = name.rpartition("/")
            if file not in (".zarray", ".zattrs", "zarr.json") or self._options.skips(path.removeprefix("data/")):
                continue
            about = store.read_json(name)
            if file == ".zarray" or (file == "zarr.json" and about.get("node_type") == "array"):
                yield path, ZarrArray(store, path, about, self._options.missing_chunks == "fill")
            for own, value in (about if file == ".zattrs" else about.get("attributes") or {}).items():
                yield EPISODE_PREFIX + f"{path}/{own}".lstrip("/"), Value(value)

    def _describe(self, arrays: Mapping[str, StoredArray]) -> None:
        episodes, frames = len(self._starts) - 1, int(self._starts[-1])
        self._arrays: dict[str, StoredArray] = {}
        self._by_episode, fields, longer = set(), [], {}
        for path, array in arrays.items():
            per_frame = path.startswith("data/") and bool(array.shape)
            key = path.removeprefix("data/") if per_frame else EPISODE_PREFIX + re.sub("^(meta|episode)/", "", path)
            if not can_read(array.dtype) or array.dtype.names or key in self._arrays:
                self.leave_out(f"{path}, which no field can hold")
                continue
            self._arrays[key] = array
            if path.startswith("meta/") and array.shape[:1] == (episodes,):
                self._by_episode.add(key)
            elif per_frame and array.shape[0] > frames:
                longer[key] = array.shape[0] - frames
            with located(field=key):
                fields.append(field_of(key, self._array(key, 0, 0), per_frame=per_frame))
        if longer:
            rows = max(longer.values())
            self.leave_out(f"the last {rows:,} rows of {listing(longer)}, which lie after the last episode", rows)
        if not any(not field.per_episode for field in fields):
            raise MetadataError("it has no array under data/. Restore it.")
        is_umi = "robot0_eef_rot_axis_angle" in self._arrays
        fps = _UMI_FPS if is_umi else _PUSH_T_FPS if self._arrays.keys() >= _PUSH_T_KEYS else None
        schema = Schema(map(_of_umi, fields) if is_umi else fields, self._options.fps or fps)
        self.schema = attach_rows(attach_cameras(schema)).with_guessed_roles()
        if is_umi and "action" not in schema:
            keys = ", ".join(field.key for field in self.schema.with_role("state"))
            warn(
                f"{self.name}: UMI records no action. To take the next state for it, add "
                f"-t 'concat: {{keys: [{keys}], into: state}}' -t 'action_from_state: {{state: state}}'."
            )

    def _array(self, key: str, index: int, rows: int) -> StoredArray:
        array = self._arrays[key]
        if not key.startswith(EPISODE_PREFIX) and array.shape[0] < rows:
            raise DataError(
                f"it has {array.shape[0]} rows, and this episode ends at {rows}. Restore it.", cause="mismatch"
            )
        return Row(array, index) if key in self._by_episode else array

    def episode(self, split: str, index: int) -> Episode:
        start, stop = self._starts[index : index + 2].tolist()
        place = {"file": self._buffer, "split": split, "episode": index}
        columns = {
            key: StoredRows(partial(self._array, key, index, stop), field, start, False, place)
            for key, field in self.schema.items()
        }
        return Episode(self.schema, columns, stop - start, place)

    def lengths(self, span: Span) -> Sequence[int]:
        return list(np.diff(self._starts[span.start : span.stop + 1]).tolist())

    def stated_length(self, split: str, index: int) -> int:
        return self.lengths(Span(split, index, index + 1))[0]


def _starts_in(ends: StoredArray | None, others: Mapping[str, StoredArray]) -> Any:
    if ends is None or len(ends.shape) != 1 or ends.dtype.kind not in "iu":
        raise MetadataError(
            f"it is no replay buffer, which has a list of integers in {_ENDS}. It has {listing(others)}."
        )
    starts = np.concatenate([[0], ends.whole().astype(np.int64)])
    if len(starts) < 2 or not 0 <= np.diff(starts).min() <= np.diff(starts).max() <= limits.EPISODE_FRAMES:
        raise MetadataError(f"{_ENDS} is empty, falls, or rises by over {limits.EPISODE_FRAMES:,}. Restore it.")
    return starts


def _of_umi(field: Field) -> Field:
    if field.key.endswith("_rot_axis_angle") and field.shape == (3,):
        field = field.replace(parts=[VectorPart("rotation", (0, 3), rotation="rotvec")])
    return field.replace(role="state") if _UMI_STATE.fullmatch(field.key) else field
