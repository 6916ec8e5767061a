"""A link as one of refold's own datasets, to inspect, check or view what its trainer will get."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refold.data.column import ArrayColumn, Column, Reading
from refold.data.dataset import Reader, Shard
from refold.data.episode import Episode
from refold.data.history import LINK_FILE
from refold.data.splits import Span
from refold.data.values import Array, Frames
from refold.linking.frames import LinkedFrames
from refold.linking.record import Record
from refold.storage import Location


def open_link(folder: Location) -> tuple[Record, LinkedFrames]:
    record = Record.read(folder)
    return record, LinkedFrames(*record.open_unchanged(folder), record.cache)


class LinkReader(Reader):
    format, has_roles = "link", True

    def __init__(self, folder: Location) -> None:
        record, self._frames = open_link(folder)
        self.name, self.location, self.folder, self.history = folder.name, folder, folder, record.history
        self.files = folder.files(deep=True)
        self.schema = self._frames.schema.without(["task_index"]).portable()
        self.shards = {"train": [Shard(len(self._frames.episodes[0]), (LINK_FILE,))]}

    def __reduce__(self) -> tuple[Any, ...]:
        return LinkReader, (self.folder,)

    def lengths(self, span: Span) -> Sequence[int]:
        return list(np.diff(self._frames.episodes[1][span.start : span.stop + 1]).tolist())

    def episode(self, split: str, index: int) -> Episode:
        link = self._frames
        positions, firsts = link.episodes
        items = np.arange(firsts[index], firsts[index + 1])
        columns: dict[str, Column] = {key: _Linked(link, key, link.frames_of(items)) for key in self.schema}
        columns |= {key: ArrayColumn(values) for key, values in link.numbering(items).items()}
        of_episode = link.episode_values(int(positions[index]))
        columns |= {key: ArrayColumn(values, is_constant=True) for key, values in of_episode.items()}
        return Episode(self.schema, columns, len(items), {"split": split, "episode": index})

    def close(self) -> None:
        self._frames.close()


class _Linked(Column):
    def __init__(self, link: LinkedFrames, key: str, frames: Frames) -> None:
        self._link, self._key, self._frames = link, key, frames
        self.frame_bytes = link.schema[key].nominal_bytes

    def read(self, frames: Frames, reading: Reading) -> Array:
        return self._link.read([self._key], self._frames[frames])[self._key]
