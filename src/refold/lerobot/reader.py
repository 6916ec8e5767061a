"""lerobot's interface for a reader, over a link's items."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from lerobot.datasets.dataset_reader import BaseDatasetReader
from lerobot.datasets.feature_utils import check_delta_timestamps, get_delta_indices
from lerobot.datasets.utils import resolve_episode_indices

from refold.data.values import Frames
from refold.errors import redirect_warnings
from refold.linking.items import Items
from refold.linking.reader import open_link
from refold.storage import as_location
from refold.utils.threads import keep_freed_memory


class TrainersReader(BaseDatasetReader):  # type: ignore[misc]
    """Each process opens the source for itself, so that no decoder or lock crosses a fork."""

    def __init__(
        self,
        meta: Any,
        episodes: list[int] | None = None,
        delta_timestamps: dict[str, list[float]] | None = None,
        image_transforms: Callable[[Any], Any] | None = None,
        tolerance_s: float = 1e-4,
        return_uint8: bool = False,
        depth_output_unit: str = "mm",
        **about_files_and_the_hub: Any,
    ) -> None:
        self._folder = as_location(Path(meta.root).absolute())
        self._tasks = [str(text) for text in meta.tasks.index]
        self._cameras = [key for key in meta.camera_keys if key not in meta.depth_keys]
        self._pictures = return_uint8, depth_output_unit
        self.set_image_transforms(image_transforms)
        if delta_timestamps:
            check_delta_timestamps(delta_timestamps, meta.fps, tolerance_s)
        self._asked = get_delta_indices(delta_timestamps or {}, meta.fps)
        record, frames = open_link(self._folder)
        if (len(frames), len(frames.episodes[0])) != (meta.total_frames, meta.total_episodes):
            raise record.stale(self._folder, "has other frames than the link's metadata says")
        self.episodes = resolve_episode_indices(episodes, meta.total_episodes)
        self._positions = _Positions(frames.episodes[1], self.episodes)
        self._stamp, self._items = (record.stamp, record.history), dict[int, Items]()
        if self._asked or not frames.chunks:  # Otherwise it may have been opened only for its metadata.
            self._items[os.getpid()] = Items(frames, self._tasks, self._asked, *self._pictures)
        frames.fill_cache()
        frames.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_items": {}}

    @property
    def num_frames(self) -> int:
        return len(self._positions)

    @property
    def num_episodes(self) -> int:
        return self._positions.episodes

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        return None if self.episodes is None else self._positions

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if not len(indices):
            return []
        batch = self._opened().read(self._positions.items_at(np.array(indices, np.int64)))
        columns = {key: own if isinstance(own, list) else torch.from_numpy(own).unbind() for key, own in batch.items()}
        items = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        for item in items if self._image_transforms else ():
            item.update({key: self._image_transforms(item[key]) for key in self._cameras})
        return items

    def _opened(self) -> Items:
        if os.getpid() not in self._items:
            keep_freed_memory()
            with redirect_warnings():  # The trainer's own process has told them.
                record, frames = open_link(self._folder)
            if (record.stamp, record.history) != self._stamp:
                raise record.stale(self._folder, "was linked anew while the trainer ran")
            self._items[os.getpid()] = Items(frames, self._tasks, self._asked, *self._pictures)
        return self._items[os.getpid()]


class _Positions(Mapping[int, int]):
    """From an item's number in the link to its position among the chosen episodes, without an entry for each."""

    def __init__(self, firsts: Frames, episodes: Sequence[int] | None) -> None:
        chosen = np.arange(len(firsts) - 1) if episodes is None else np.unique(np.array(episodes, np.int64))
        self.episodes = len(chosen)
        self._starts, self._stops = firsts[chosen], firsts[chosen + 1]
        self._before = np.concatenate([[0], np.cumsum(self._stops - self._starts)])

    def __len__(self) -> int:
        return int(self._before[-1])

    def __iter__(self) -> Iterator[int]:
        return (item for start, stop in zip(self._starts, self._stops, strict=True) for item in range(start, stop))

    def __getitem__(self, item: int) -> int:
        episode = self._starts.searchsorted(item, side="right") - 1
        if episode < 0 or item >= self._stops[episode]:
            raise KeyError(item)
        return int(self._before[episode] + item - self._starts[episode])

    def items_at(self, positions: Frames) -> Frames:
        if positions.min() < -len(self) or positions.max() >= len(self):
            raise IndexError(f"no item {positions.tolist()} among {len(self)}")
        positions = positions % len(self)
        episodes = self._before.searchsorted(positions, side="right") - 1
        items: Frames = self._starts[episodes] + positions - self._before[episodes]
        return items


def localize_root(repo_id: str | None, root: object, *_: Any, **__: Any) -> NoReturn:
    """lerobot asks every reader about a dataset in a bucket, and goes on to the next at this error."""
    raise FileNotFoundError("a link is a folder on this machine")


DATASET_READER = TrainersReader
