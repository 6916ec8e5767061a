"""Datasets whose episodes are dicts of arrays: in memory, behind a lazy sequence, or from a user's format."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from math import inf
from numbers import Real
from pathlib import PurePath
from typing import Any

from refold.data.dataset import Dataset, Reader, Shard
from refold.data.episode import Episode
from refold.data.schema import Schema
from refold.data.splits import Span
from refold.engines.tasks import TASK_BYTES
from refold.errors import UsageError, located
from refold.formats import arrays
from refold.storage import FileInfo, Location, as_location
from refold.utils.lru import SizedCache

Episodes = Sequence[Any] | Mapping[str, Sequence[Any]]
_CACHE_BYTES = 256 << 20
_SMALL_EPISODE_BYTES = _CACHE_BYTES // 64


def from_episodes(
    episodes: Episodes, fps: float | None = None, fields: Mapping[str, Mapping[str, Any]] | None = None
) -> Dataset:
    """Make a dataset of episodes that are dicts of arrays, frames first.

    >>> dataset = from_episodes([{"qpos": [[0.0, 0.1], [0.2, 0.3]], "task": "wave"}], fps=30)
    >>> dataset.schema["qpos"].role, dataset[0]["task"]
    ('state', ['wave', 'wave'])

    `episodes` has a length and an index, so it may be lazy; or it maps split names to such. The first episode sets
    the keys, dtypes and shapes, and any other is checked when it is read. Values may be lists, tensors, or arrays that
    are read by slices, as h5py's are. Nested dicts give keys with slashes. A lone string or number stands for every
    frame, unless its key begins with `episode/`.

    A uint8 array of shape (frames, height, width, 3) or a list of JPEG files' bytes is a camera, and the usual keys get
    their roles. `fields` says otherwise, as a recipe's `fields:` does. In its `shape`, None marks a side that varies.
    """
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < inf):
        raise UsageError(f"`fps` is {fps!r}. Give the number of frames per second, such as 30.")
    splits = splits_of(episodes)
    split = next((name for name, own in splits.items() if len(own)), None)
    if split is None:
        raise UsageError("there are no episodes. Give at least one.")
    with arrays.as_data_error(split=split, episode=0):
        first = arrays.flatten(splits[split][0])
    with located(split=split, episode=0):
        schema = arrays.infer_schema(first, fields or {})
    return Dataset(MemoryReader("episodes", Schema(schema.values(), fps and float(fps)), splits))


def splits_of(episodes: Any) -> Mapping[str, Sequence[Any]]:
    def has_names(value: Any) -> bool:
        return isinstance(value, Mapping) and all(isinstance(name, str) for name in value)

    splits = dict(episodes) if has_names(episodes) else {"train": episodes}
    for own in splits.values():
        if not hasattr(own, "__len__") or not hasattr(own, "__getitem__") or isinstance(own, str) or has_names(own):
            raise UsageError(
                f"the episodes must have a length and an index, but are a {type(own).__name__}. Give a list of dicts, "
                "an object with __len__ and __getitem__, or a dict of these by split. Put a lone episode in a list."
            )
    return splits


class MemoryReader(Reader):
    format = "memory"
    has_roles = True
    reopen: Callable[[], Reader] | None = None
    """For episodes that come from files. Other processes call it, since open files cannot be sent to them."""

    def __init__(self, name: str, schema: Schema, splits: Mapping[str, Sequence[Any]]) -> None:
        self.name, self.schema, self.files, self._splits = name, schema, {}, splits
        self.location = self.folder = as_location(f"<{name} in memory>")
        # A lazy sequence may share one open file, so it is asked for one episode at a time.
        self._lock = threading.RLock()
        self._cache = SizedCache(_CACHE_BYTES, arrays.held_bytes)
        self._lengths: dict[tuple[str, int], int] = {}
        first = next((self.episode(split, 0) for split, own in splits.items() if len(own)), None)
        size = len(first) * sum(field.nominal_bytes for field in schema.values()) if first else 0
        self.can_seek = first is None or arrays.held_bytes(first) <= _SMALL_EPISODE_BYTES
        step = max(1, TASK_BYTES // max(1, size))
        self.shards = {
            split: [Shard(min(step, len(own) - start), ()) for start in range(0, len(own), step)]
            for split, own in splits.items()
        }

    def set_source(
        self, format: str, location: Location, files: Mapping[str, FileInfo], reopen: Callable[[], Reader]
    ) -> None:
        """Say that a format read the episodes from this file or folder."""
        self.format, self.location, self.files, self.reopen = format, location, files, reopen
        self.folder = location if location.is_folder() else location.parent
        self.name = location.resolve().name if location.is_folder() else PurePath(location.name).stem
        # Which file holds which episode is not known, so each depends on all.
        self.shards = {split: [Shard(len(own), tuple(files))] for split, own in self._splits.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return (self.reopen, ()) if self.reopen else (type(self), (self.name, self.schema, self._splits))

    @property
    def written_as(self) -> str:
        if not self.reopen:
            raise UsageError("data in memory has no format of its own. Choose one, as in to='lerobot' or to='rlds'.")
        return self.format

    def episode(self, split: str, index: int) -> Episode:
        place = {**({"file": self.location} if self.reopen else {}), "split": split, "episode": index}
        with arrays.as_data_error(**place):
            with self._lock:
                given = self._splits[split][index]
            values, length = self._values(given)
        columns = {key: arrays.column_of(values[key], field) for key, field in self.schema.items()}
        self._lengths[split, index] = length
        return Episode(self.schema, columns, length, place)

    def _values(self, given: Any) -> tuple[Mapping[str, Any], int]:
        return arrays.checked(arrays.flatten(given), self.schema)

    def seek(self, split: str, index: int) -> Episode:
        with self._lock:
            return self._cache.get((split, index), lambda: self.episode(split, index))

    def lengths(self, span: Span) -> Sequence[int]:
        places = ((span.split, index) for index in range(span.start, span.stop))
        return [self._lengths[place] if place in self._lengths else len(self.seek(*place)) for place in places]

    def close(self) -> None:
        self._cache.clear()
